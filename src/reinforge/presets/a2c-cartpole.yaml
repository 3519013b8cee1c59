env: CartPole-v1
steps: 500_000
algorithm:
  name: a2c
