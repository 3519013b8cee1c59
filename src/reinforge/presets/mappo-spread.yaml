env: mpe/simple_spread-v4
steps: 500_000
num_envs: 8
algorithm:
  name: ppo
  central_critic: true
  gamma: 0.95
  rollout_length: 125
  minibatch_size: 256
  epochs: 5
  learning_rate: {start: 1.5e-3, end: 0}
  entropy_coef: {start: 0.01, end: 0}
