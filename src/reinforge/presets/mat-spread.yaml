env: mpe/simple_spread-v4
steps: 800_000
num_envs: 8
network: {activation: relu}
algorithm:
  name: mat
  gamma: 0.9
  gae_lambda: 0.8
  rollout_length: 125
  epochs: 5
  learning_rate: {start: 5e-4, end: 0}
  entropy_coef: {start: 0.01, end: 0}
