env: Hopper-v5
steps: 1_000_000
num_envs: 8
network: {activation: tanh}
algorithm:
  name: ppo
  minibatch_size: 128
  learning_rate: {start: 3e-4, end: 0}
  gamma: 0.99
  rollout_length: 256
