env: CartPole-v1
steps: 500_000
cluster: {runners: 2, asynchronous: true}
num_envs: 32
algorithm:
  name: appo
  rollout_length: 64
