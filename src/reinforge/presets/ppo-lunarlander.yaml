env: LunarLander-v3
steps: 500_000
num_envs: 16
algorithm:
  name: ppo
  gamma: 0.999
  gae_lambda: 0.98
  minibatch_size: 256
  entropy_coef: {start: 0.01, end: 0}
  learning_rate: {start: 1e-3, end: 0}
  rollout_length: 256
  epochs: 10
