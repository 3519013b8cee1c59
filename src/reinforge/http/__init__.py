"""What the server of a trained policy shares with the trainer that simulators call."""
