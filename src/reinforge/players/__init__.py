"""The kinds of player: a policy, a script or random play. `kinds.py` has the table of them."""
