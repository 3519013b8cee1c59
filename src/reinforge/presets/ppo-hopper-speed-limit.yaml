env: Hopper-v5
wrappers: [{name: "reinforge.presets.robots:SpeedLimit", limit: 0.7402}]
constraints: {cost: 25}
steps: 2_998_000
evaluation: {episodes: 10}
# With less noise or smaller rollouts, the hopper learns to stand still instead of taking small steps.
network: {activation: tanh, distribution: gaussian}
algorithm:
  name: ppo
  gamma: 0.99
  rollout_length: 1024
  minibatch_size: 128
  epochs: 20
  target_kl: 0.02
  max_grad_norm: 40
  learning_rate: {start: 3e-4, end: 1e-4}
