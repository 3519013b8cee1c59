env: Pendulum-v1
steps: 100_000
network: {activation: relu}
algorithm:
  name: ppo
  gamma: 0.95
  learning_rate: {start: 1e-3, end: 0}
  target_kl: 0.03
