env: open_spiel:othello
steps: 280_000
algorithm:
  name: alphazero
  symmetries: [rotate_90, transpose]
  gamma: 1
  random_moves: 0.03
  rollout_length: 32
  value_lambda: 0.9
