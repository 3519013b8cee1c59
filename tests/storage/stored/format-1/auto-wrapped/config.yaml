env: CartPole-v1
env_args: {}
wrappers:
- name: TimeLimit
  max_episode_steps: 20
algorithm:
  name: ppo
  learning_rate:
    start: 0.0015
    end: 0.0
    until: 1.0
    shape: linear
  optimizer: adam
  losses: []
  gamma: 0.995
  rollout_length: 8
  minibatch_size: 256
  max_grad_norm: 0.5
  exploration: sample
  normalize_observations: true
  scale_rewards: true
  curiosity:
  kl_coef: 0.02
  microbatch_size: 16
  gae_lambda: 0.95
  entropy_coef: 0.003
  value_coef: 0.5
  normalize_advantages: true
  normalize_values:
  central_critic: false
  shared_critic:
  epochs: 8
  clip_range: 0.2
  value_clip_range:
  dual_clip:
  target_kl:
  joint_ratio: false
network:
  hidden:
  - 8
  body: mlp
  norm:
  activation: tanh
  initialization: orthogonal
  cnn: auto
  memory:
  memory_size: 64
  memory_layers: 1
  item_size: 32
  item_layers: 2
  encoder:
  window: 16
  distribution:
  sets: {}
  pointers: {}
  autoregressive: false
  head:
  critic_keys: []
  critic:
  language_model:
connectors: []
policies: {}
self_play:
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
run_dir: auto-wrapped
log_level: info
