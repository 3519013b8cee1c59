env: CartPole-v1
steps: 5_000
# `reinforge record` writes this from a run of ppo-cartpole.
dataset: data/cartpole-v0
algorithm:
  name: bc
