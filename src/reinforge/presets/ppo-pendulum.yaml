env: Pendulum-v1
steps: 100_000
# A plain Gaussian's mean drifts beyond the torque's bounds here, where every sample acts alike.
network: {activation: relu, distribution: squashed_gaussian}
algorithm:
  name: ppo
  gamma: 0.95
  learning_rate: {start: 1e-3, end: 0}
