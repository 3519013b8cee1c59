"""Envs that are written in PyTorch. Nothing else in `envs` imports PyTorch, so this package is imported only on use."""
