env:
env_args: {}
wrappers: []
algorithm:
  name: bc
  learning_rate:
    start: 0.001
    end: 0.0
    until: 1.0
    shape: linear
  optimizer: adam
  losses: []
  gamma: 0.99
  rollout_length: 8
  minibatch_size: 256
  max_grad_norm:
  exploration: sample
  normalize_observations: true
  scale_rewards: false
  curiosity:
  burn_in: 8
  entropy_coef: 0.0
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
  path:
  - log.csv
  validation: 0.1
  seed:
  episode: episode
  time:
  observation:
  - obs*
  action:
  - action
  reward: reward
  end: terminated
  cut:
  agents:
  mask:
  probability:
  action_space:
  decimal:
init_from:
steps: 64
seed: 0
num_envs:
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
run_dir: bc-words
log_level: info
