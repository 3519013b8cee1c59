env: reinforge.presets.reviews:reviews
steps: 640
num_envs: 32
network:
  language_model: {name: distilbert/distilgpt2, lora_rank: 16, max_new_tokens: 20}
algorithm:
  name: grpo
  microbatch_size: 32
  learning_rate: {start: 1.5e-3, end: 0}
