"""Positions are envs in the middle of an episode, which search copies and steps. There is a kind for each env API."""

from reinforge.envs.positions.chance import Chance
from reinforge.envs.positions.position import Position, Unsearchable

__all__ = ["Chance", "Position", "Unsearchable"]
