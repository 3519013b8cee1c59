env: tests.combinations.envs:Single
env_args:
  observation: box
  action: masked
wrappers: []
algorithm:
  name: dreamer
  learning_rate: 0.001
  optimizer: laprop
  losses: []
  gamma: 0.997
  rollout_length: 8
  minibatch_size: 8
  max_grad_norm:
  exploration: sample
  normalize_observations: false
  scale_rewards: false
  curiosity:
  size: 1m
  actor_rate: 0.3
  sequence_length: 4
  imagined_starts: 2
  horizon: 15
  return_lambda: 0.95
  entropy_coef: 0.0003
  steps_per_update: 8.0
  warmup_steps: 16
  replay_capacity: 99
network:
  hidden: []
  body: mlp
  norm:
  activation:
  initialization:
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
run_dir: dreamer
log_level: info
