"""Collecting experience: from an env adapter and policies to tables."""

from reinforge.runner.lane import Lane, Learning
from reinforge.runner.runner import Rollout, Runner

__all__ = ["Lane", "Learning", "Rollout", "Runner"]
