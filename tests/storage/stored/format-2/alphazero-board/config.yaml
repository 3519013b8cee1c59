env: open_spiel:tic_tac_toe
env_args: {}
wrappers: []
algorithm:
  name: alphazero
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
  normalize_observations: false
  scale_rewards: false
  curiosity:
  simulations: 4
  random_moves: 0.1
  symmetries: []
  value_lambda: 0.7
  value_coef: 1.0
  steps_per_update: 16.0
  replay_capacity: 64
network:
  hidden: []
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
    name: board
    shape:
    - 3
    - 3
    - 3
    planes_last: false
    channels: 4
    blocks: 1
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
run_dir: alphazero-board
log_level: info
