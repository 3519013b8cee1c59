env: CartPole-v1
steps: 100_000
algorithm:
  name: ppo
