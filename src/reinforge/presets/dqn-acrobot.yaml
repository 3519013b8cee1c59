env: Acrobot-v1
steps: 100_000
algorithm:
  name: dqn
  n_step: 3
  steps_per_update: 2
  replay_capacity: 50_000
