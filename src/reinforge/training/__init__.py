"""Training: its settings, its loop and stages, and the trainer that drives them."""
