env: Hopper-v5
wrappers: [{name: "reinforge.presets.robots:SpeedLimit", limit: 0.7402}]
constraints: {cost: 25}
steps: 3_000_000
num_envs: 8
evaluation: {episodes: 10}
# With less noise the hopper learns to stand still, and with much larger rollouts to fall early.
network: {activation: tanh, distribution: gaussian}
algorithm:
  name: ppo
  gamma: 0.99
  rollout_length: 512
  minibatch_size: 128
  target_kl: 0.02
  entropy_coef: {start: 0.007, end: 0}
  learning_rate: {start: 3e-4, end: 1.5e-4}
