env: tests.combinations.envs:Single
env_args:
  observation: box
  action: box
wrappers: []
algorithm:
  name: crossq
  learning_rate: 0.001
  optimizer:
    name: adam
    betas:
    - 0.5
    - 0.999
  losses: []
  gamma: 0.99
  rollout_length: 8
  minibatch_size: 8
  max_grad_norm:
  exploration: sample
  normalize_observations: true
  scale_rewards: true
  curiosity:
  burn_in: 8
  n_step: 1
  tau: 1.0
  target_update_every: 1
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
  critics: 2
  entropy_coef:
  target_entropy:
  initial_temperature: 0.01
  policy_delay: 3
  atoms: 5
  value_limit: 1000.0
network:
  hidden:
  - 4
  body: residual
  norm: batch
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
policies: {}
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
run_dir: crossq-residual
log_level: info
