env: reinforge.presets.envs:cartpole_without_velocities
steps: 100_000
num_envs: 8
network: {memory: lstm, hidden: [64], window: 8}
algorithm:
  name: ppo
  gamma: 0.99
  gae_lambda: 0.9
  rollout_length: 64
  minibatch_size: 256
  learning_rate: {start: 1e-3, end: 0}
  target_kl: 0.02
  entropy_coef: 0.005
  epochs: 10
