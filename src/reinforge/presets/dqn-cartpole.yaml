env: CartPole-v1
steps: 50_000
algorithm:
  name: dqn
  learning_rate: {start: 1e-3, end: 0}
  n_step: 3
  steps_per_update: 2
  exploration: {name: epsilon_greedy, epsilon: {start: 1, end: 0.04, until: 0.16}}
