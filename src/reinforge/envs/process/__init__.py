"""Stepping envs in worker processes, which are replaced when they fail."""
