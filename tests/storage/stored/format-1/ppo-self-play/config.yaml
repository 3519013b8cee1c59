env: classic/tictactoe-v3
env_args: {}
wrappers: []
algorithm:
  name: ppo
  learning_rate:
    start: 0.0005
    end: 0.0
    until: 1.0
    shape: linear
  gamma: 0.99
  rollout_length: 8
  minibatch_size: 16
  max_grad_norm: 0.5
  exploration: sample
  normalize_observations: true
  scale_rewards: true
  curiosity:
  gae_lambda: 0.95
  entropy_coef: 0.0
  value_coef: 0.5
  normalize_advantages: true
  normalize_values:
  central_critic: false
  shared_critic:
  epochs: 2
  clip_range: 0.2
  value_clip_range:
  dual_clip:
  target_kl:
network:
  hidden:
  - 8
  activation: tanh
  initialization: orthogonal
  cnn: auto
  memory:
  memory_size: 64
  memory_layers: 1
  window: 16
  encoder:
  distribution:
  critic_keys: []
connectors: []
policies: {}
self_play:
  pool_size: 2
  snapshot_every: 32
  sampling: prioritized
  mirror: 0.5
dataset:
init_from:
steps: 64
seed: 0
num_envs: 2
workers: 0
max_restarts: 10
env_timeout: 300.0
cluster:
evaluation:
checkpoint_every: 1000000
keep_checkpoints: 3
callbacks: []
trackers: []
engine: auto
device: auto
precision: float32
run_dir: run
log_level: warning
