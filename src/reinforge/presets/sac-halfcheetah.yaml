env: HalfCheetah-v5
steps: 1_000_000
num_envs: 4
algorithm:
  name: sac
  learning_rate: {start: 1e-3, end: 1e-4}
  warmup_steps: 10_000
  steps_per_update: 3
  tau: 0.01
  normalize_observations: false
