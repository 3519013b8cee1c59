"""Envs that are written in PyTorch. Workers start without it, and import only `kinds` and `recognising`."""
