env: Pendulum-v1
steps: 20_000
network: {hidden: [128, 128]}
algorithm:
  name: td3
  gamma: 0.98
