env: HalfCheetah-v5
steps: 1_000_000
algorithm:
  name: sac
  learning_rate: 3e-4
  warmup_steps: 10_000
  normalize_observations: false
