env: Pendulum-v1
steps: 100_000
algorithm:
  name: ppo
  gamma: 0.9
  learning_rate: {start: 2e-3, end: 0}
