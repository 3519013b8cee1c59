"""Stores experience as a table of linked rows: in a rollout, in a replay buffer, or read from a dataset."""
