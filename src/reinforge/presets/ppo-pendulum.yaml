env: Pendulum-v1
steps: 100_000
