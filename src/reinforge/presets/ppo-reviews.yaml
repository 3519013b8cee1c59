env: reinforge.presets.reviews:reviews
steps: 960
num_envs: 32
network:
  language_model: {name: distilbert/distilgpt2, lora_rank: 16, max_new_tokens: 20}
algorithm:
  name: ppo
  microbatch_size: 32
  kl_coef: 0.05
  epochs: 1
  learning_rate: {start: 1.5e-3, end: 0}
