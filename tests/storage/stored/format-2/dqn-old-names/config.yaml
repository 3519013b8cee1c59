env: tests.games:OldNames
env_args: {}
wrappers: []
algorithm:
  name: dqn
  learning_rate:
    start: 0.001
    end: 0.0
    until: 1.0
    shape: linear
  optimizer: adam
  losses: []
  gamma: 0.99
  rollout_length: 8
  minibatch_size: 8
  max_grad_norm: 10.0
  exploration: epsilon_greedy
  normalize_observations: true
  scale_rewards: false
  curiosity:
  burn_in: 8
  n_step: 1
  tau: 1.0
  target_update_every: 100
  replay_capacity: 99
  warmup_steps: 16
  random_warmup: true
  steps_per_update: 8.0
  prioritized: false
  priority_exponent: 0.6
  importance_exponent:
    start: 0.4
    end: 1.0
    until: 1.0
    shape: linear
  her:
  save_replay: true
  double: true
  dueling: false
  noisy: false
  quantiles: 1
network:
  hidden:
  - 8
  body: mlp
  norm:
  activation: relu
  initialization: pytorch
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
policies:
  lanes:
    agents: lanes
    algorithm:
    network:
    connectors:
    frozen:
    random: false
    script:
  tally:
    agents: tally
    algorithm:
    network:
    connectors:
    frozen:
    random: false
    script:
self_play:
dataset:
init_from:
baseline: {}
teacher:
imitation:
  steps:
  fade:
constraints: {}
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
run_dir: dqn-old-names
log_level: info
