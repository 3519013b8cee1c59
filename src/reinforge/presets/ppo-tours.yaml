env: reinforge.presets.envs:Tour
steps: 700_000
num_envs: 64
network: {pointers: {action: observation}}
algorithm:
  name: ppo
  shared_critic: true
  gamma: 1
  rollout_length: 38
  minibatch_size: 256
  epochs: 2
  learning_rate: {start: 2e-3, end: 0}
  entropy_coef: 0
