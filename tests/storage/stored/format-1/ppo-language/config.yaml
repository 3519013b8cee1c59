env: tests.language_toys:Chatter
env_args: {}
wrappers: []
algorithm:
  name: ppo
  learning_rate: 1e-05
  optimizer: adam
  losses: []
  gamma: 1.0
  rollout_length: 1
  minibatch_size: 32
  max_grad_norm: 1.0
  exploration: sample
  normalize_observations: false
  scale_rewards: false
  curiosity:
  kl_coef: 0.02
  microbatch_size: 16
  gae_lambda: 1.0
  entropy_coef: 0.0
  value_coef: 0.1
  normalize_advantages: true
  normalize_values:
  central_critic: false
  shared_critic:
  epochs: 2
  clip_range: 0.2
  value_clip_range:
  dual_clip:
  target_kl:
  joint_ratio: false
network:
  hidden:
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
    name: stored/tiny
    revision: '0000000000000000000000000000000000000000'
    lora_rank:
    max_new_tokens: 3
    max_context: 256
    temperature: 1.0
    system_prompt:
    trust_code: false
connectors: []
policies: {}
self_play:
dataset:
init_from:
steps: 64
seed: 0
num_envs: 4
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
run_dir: ppo-language
log_level: info
