env: CartPole-v1
steps: 50_000
# Without layer normalisation, the action values diverge on many seeds.
network: {hidden: [64, 64], norm: layer}
algorithm:
  name: dqn
  minibatch_size: 64
  n_step: 10
  dueling: true
  target_update_every: 200
  exploration: {name: epsilon_greedy, epsilon: {start: 1, end: 0.1, until: 0.16}}
