env: Pendulum-v1
steps: 100_000
num_envs: 8
# A plain Gaussian's mean drifts beyond the torque's bounds here, where every sample acts alike.
network: {activation: relu, distribution: squashed_gaussian}
algorithm:
  name: ppo
  gamma: 0.95
  learning_rate: {start: 1e-3, end: 0}
  rollout_length: 256
  minibatch_size: 64
