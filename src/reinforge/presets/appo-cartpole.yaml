env: CartPole-v1
steps: 1_000_000
cluster: {runners: 2, asynchronous: true}
num_envs: 32
algorithm:
  name: appo
  rollout_length: 64
