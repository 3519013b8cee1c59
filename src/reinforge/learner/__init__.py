"""Runs an algorithm's updates: optimisers, schedules, capture and several learners."""

from reinforge.learner.learner import Learner, Progress
from reinforge.learner.minimizer import Minimizer
from reinforge.learner.objective import Objective, RewardModel

__all__ = ["Learner", "Minimizer", "Objective", "Progress", "RewardModel"]
