env: Pendulum-v1
env_args:
  max_episode_steps: 8
algorithm:
  name: sac
  learning_rate: 0.001
  gamma: 0.99
  rollout_length: 8
  minibatch_size: 8
  max_grad_norm:
  exploration: sample
  normalize_observations: true
  scale_rewards: false
  curiosity:
  burn_in: 8
  n_step: 1
  tau: 0.005
  target_update_every: 1
  replay_capacity: 60
  warmup_steps: 16
  random_warmup: true
  steps_per_update: 8.0
  prioritized: true
  priority_exponent: 0.6
  importance_exponent: 0.5
  save_replay: true
  critics: 2
  entropy_coef:
  target_entropy:
  initial_temperature: 1.0
network:
  hidden:
  - 4
  activation: relu
  initialization: pytorch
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
checkpoint_every: 1000
keep_checkpoints: 1
callbacks: []
trackers: []
engine: auto
device: auto
precision: float32
run_dir: sac-replay
log_level: warning
