env: tests.language_toys:stored_prompts
env_args: {}
wrappers: []
algorithm:
  name: grpo
  learning_rate: 0.0002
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
  microbatch_size: 16
  kl_coef: 0.02
  group_size: 2
  epochs: 1
  clip_range: 0.2
  normalize_advantages: false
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
    lora_rank: 2
    adapter:
    max_new_tokens: 3
    max_context: 256
    temperature: 1.0
    top_p: 0.9
    stop: []
    chat_template_args: {}
    system_prompt:
    trust_code: false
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
run_dir: grpo-prompts
log_level: info
