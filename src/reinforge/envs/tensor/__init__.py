"""Envs that are written in PyTorch. Workers start without it, so this package is imported only on use."""
