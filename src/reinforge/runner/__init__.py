"""Collecting experience: from an env adapter and policies to tables."""

from reinforge.runner.policy_runner import Lane, Learning, Player
from reinforge.runner.runner import Casting, Rollout, Runner
from reinforge.runner.scripted import Scripted

__all__ = ["Casting", "Lane", "Learning", "Player", "Rollout", "Runner", "Scripted"]
