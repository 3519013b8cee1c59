env: Pendulum-v1
steps: 20_000
network: {hidden: [128, 128]}
algorithm:
  name: tqc
  gamma: 0.98
  rollout_length: 256
