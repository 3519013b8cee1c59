env: MountainCar-v0
steps: 120_000
algorithm:
  name: dqn
  learning_rate: {start: 2e-3, end: 0}
  gamma: 0.98
  n_step: 3
  steps_per_update: 2
  replay_capacity: 30_000
  target_update_every: 200
