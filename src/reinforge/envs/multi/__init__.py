"""Multi-agent envs: PettingZoo, RLlib-style dicts and Tuple spaces."""
