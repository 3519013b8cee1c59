"""One file for each algorithm. Importing this package registers their names."""

from reinforge.algorithms.a2c import A2C
from reinforge.algorithms.base import Algorithm
from reinforge.algorithms.ppo import PPO

__all__ = ["A2C", "PPO", "Algorithm"]
