env: Acrobot-v1
steps: 1_000_000
num_envs: 16
algorithm:
  name: ppo
  minibatch_size: 256
  epochs: 4
  gae_lambda: 0.94
  learning_rate: {start: 1e-3, end: 0}
  gamma: 0.99
  rollout_length: 256
  entropy_coef: 0
