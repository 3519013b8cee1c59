env: Hopper-v5
wrappers: [{name: "reinforge.presets.robots:SpeedLimit", limit: 0.7402}]
constraints: {cost: 25}
steps: 3_000_000
evaluation: {episodes: 16}
network: {activation: tanh}
algorithm:
  name: ppo
  gamma: 0.99
  rollout_length: 512
  minibatch_size: 256
  entropy_coef: {start: 0.01, end: 0, until: 0.8}
  learning_rate: {start: 4e-4, end: 0}
