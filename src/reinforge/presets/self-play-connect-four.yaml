env: classic/connect_four-v3
steps: 1_500_000
num_envs: 64
self_play: {pool_size: 4}
network: {hidden: [128, 128], activation: relu}
algorithm:
  name: ppo
  rollout_length: 64
  minibatch_size: 256
  epochs: 4
  learning_rate: {start: 1e-3, end: 0}
  entropy_coef: {start: 0.1, end: 0.03}
  normalize_observations: false
  gamma: 0.99
