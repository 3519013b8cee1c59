"""The learner runs an algorithm's updates. It provides optimisers, schedules, capture and data-parallel training."""

from reinforge.learner.learner import Learner
from reinforge.learner.minimizer import Minimizer
from reinforge.learner.objective import Objective, RewardModel
from reinforge.learner.protocols import Progress
from reinforge.learner.smooth import Smooth

__all__ = ["Learner", "Minimizer", "Objective", "Progress", "RewardModel", "Smooth"]
