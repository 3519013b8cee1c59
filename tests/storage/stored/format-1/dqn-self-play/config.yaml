env: classic/tictactoe-v3
env_args: {}
algorithm:
  name: dqn
  learning_rate: 0.001
  gamma: 0.99
  rollout_length: 8
  minibatch_size: 8
  max_grad_norm: 10.0
  exploration:
    name: epsilon_greedy
    epsilon: 0.5
  normalize_observations: true
  scale_rewards: false
  curiosity:
  burn_in: 8
  n_step: 1
  tau: 1.0
  target_update_every: 100
  replay_capacity: 60
  warmup_steps: 16
  random_warmup: true
  steps_per_update: 4.0
  prioritized: false
  priority_exponent: 0.6
  importance_exponent:
    start: 0.4
    end: 1.0
    until: 1.0
    shape: linear
  save_replay: true
  double: true
  dueling: false
  noisy: false
  quantiles: 1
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
  pool_size: 1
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
checkpoint_every: 1000
keep_checkpoints: 1
callbacks: []
trackers: []
engine: auto
device: auto
precision: float32
run_dir: dqn-self-play
log_level: warning
