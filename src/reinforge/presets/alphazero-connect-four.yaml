env: open_spiel:connect_four
env_args: {egocentric_obs_tensor: true}
steps: 800_000
algorithm:
  name: alphazero
  symmetries: flip_columns
  random_moves: 0.25
