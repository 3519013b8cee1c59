env: classic/connect_four-v3
steps: 600_000
num_envs: 64
self_play: {pool_size: 4}
network: {hidden: [128, 128], activation: relu}
algorithm:
  name: ppo
  rollout_length: 64
  minibatch_size: 256
  epochs: 4
  learning_rate: {start: 1e-3, end: 0}
  entropy_coef: 0.05
  normalize_observations: false
