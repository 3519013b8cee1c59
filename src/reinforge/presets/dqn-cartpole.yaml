env: CartPole-v1
steps: 50_000
# Without layer normalisation, the action values diverge on many seeds.
network: {hidden: [64, 64], norm: layer}
algorithm:
  name: dqn
  minibatch_size: 64
  n_step: 5
  dueling: true
  target_update_every: 50
  # With less, the replay fills with balanced poles, and the policy forgets how to recover.
  exploration: {name: epsilon_greedy, epsilon: {start: 1, end: 0.3, until: 0.16}}
