reason: '`algorithm: auto` chose PPO, as the actions are discrete and an env step
  takes 0.11 ms.'
settings:
  algorithm:
    learning_rate:
      start: 0.0015
      end: 0.0
    gamma: 0.995
    rollout_length: 8
    minibatch_size: 256
    entropy_coef: 0.003
    epochs: 8
