env: tests.combinations.envs:in_turns
env_args:
  observation: box
  action: masked
wrappers: []
algorithm:
  name: ppo
  learning_rate: 0.01
  optimizer: adam
  losses: []
  gamma: 0.995
  rollout_length: 8
  minibatch_size: 16
  max_grad_norm: 0.5
  exploration: sample
  normalize_observations: true
  scale_rewards: true
  curiosity:
  gae_lambda: 0.95
  entropy_coef: 0.003
  value_coef: 0.5
  normalize_advantages: true
  normalize_values:
  central_critic: false
  shared_critic:
  epochs: 1
  clip_range: 0.2
  value_clip_range:
  dual_clip:
  target_kl:
  desired_kl:
  mirror:
  joint_ratio: false
  kl_coef: 0.02
  microbatch_size: 16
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
  pool_size: 8
  snapshot_every:
  sampling: prioritized
  mirror: 0.5
  opponents: {}
  opponent_share: 0.25
  sides:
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
workers: 2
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
run_dir: ppo-self-play-workers
log_level: info
