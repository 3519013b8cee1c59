env: classic/tictactoe-v3
steps: 600_000
num_envs: 64
self_play: {pool_size: 4, sampling: uniform}
network: {hidden: [128, 128], activation: relu}
algorithm:
  name: ppo
  rollout_length: 64
  minibatch_size: 256
  epochs: 4
  learning_rate: {start: 2e-3, end: 0}
  entropy_coef: {start: 0.3, end: 0.1}
  normalize_observations: false
  gamma: 0.99
