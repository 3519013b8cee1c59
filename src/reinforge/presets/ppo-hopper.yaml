env: Hopper-v5
steps: 1_000_000
network: {distribution: {name: gaussian, log_std: -0.5}}
algorithm:
  name: ppo
  minibatch_size: 128
  learning_rate: {start: 3e-4, end: 0}
