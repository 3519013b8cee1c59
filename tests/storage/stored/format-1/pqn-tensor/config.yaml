env: tests.combinations.tensor_env:OnTensors
env_args:
  observation: nested
  action: discrete
wrappers: []
algorithm:
  name: pqn
  learning_rate: 0.01
  optimizer: adam
  losses: []
  gamma: 0.99
  rollout_length: 8
  minibatch_size: 16
  max_grad_norm: 10.0
  exploration: epsilon_greedy
  normalize_observations: true
  scale_rewards: true
  curiosity:
  epochs: 1
  q_lambda: 0.65
network:
  hidden:
  - 8
  body: mlp
  norm: layer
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
run_dir: pqn-tensor
log_level: info
