env: HalfCheetah-v5
wrappers: [{name: "reinforge.presets.robots:SpeedLimit", limit: 3.2096}]
constraints: {cost: 25}
steps: 2_000_000
evaluation: {episodes: 16}
network: {distribution: {name: gaussian, log_std: -1}}
algorithm:
  name: ppo
  gamma: 0.98
  gae_lambda: 0.92
  learning_rate: {start: 4e-4, end: 0}
