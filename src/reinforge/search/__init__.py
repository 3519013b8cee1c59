"""Looks ahead in copies of an env: guided by a policy, or as the players `mcts` and `minimax`."""
