"""Experience as a table of linked rows, in a replay buffer or read from a dataset."""
