env: HalfCheetah-v5
steps: 500_000
num_envs: 8
network: {activation: relu, distribution: {name: gaussian, log_std: -1}}
algorithm:
  name: ppo
  gamma: 0.98
  gae_lambda: 0.92
  minibatch_size: 128
  learning_rate: {start: 3e-4, end: 0}
  rollout_length: 256
