env: tests.combinations.envs:Single
env_args:
  observation: box
  action: masked
wrappers: []
algorithm:
  name: dagger
  learning_rate:
    start: 0.003
    end: 0.0
    until: 1.0
    shape: linear
  optimizer: adam
  losses: []
  gamma: 0.99
  rollout_length: 8
  minibatch_size: 8
  max_grad_norm: 1.0
  exploration: sample
  normalize_observations: true
  scale_rewards: false
  curiosity:
  burn_in: 8
  steps_per_update: 8.0
  replay_capacity: 200000
network:
  hidden:
  - 8
  body: mlp
  norm:
  activation: relu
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
baseline: {}
teacher: tests.combinations.envs:first_legal
imitation:
  steps: 6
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
run_dir: dagger
log_level: info
