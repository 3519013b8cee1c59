"""What an algorithm hands to a learner."""

from torch import nn

from reinforge.core.spaces import Array
from reinforge.data.table import Table
from reinforge.learner.learner import Learner
from reinforge.policy import Policy


class Objective(nn.Module):
    """An algorithm's extra networks and its losses. Modules that it holds are saved with the run."""

    def __init__(self, learner: Learner) -> None:
        super().__init__()
        self.learner = learner

    @property
    def policy(self) -> Policy:
        return self.learner.policy

    def update(self, table: Table) -> None:
        """Learns from one rollout."""
        raise NotImplementedError


class RewardModel(nn.Module):
    """Turns the env's rewards into those that are learned from. This one leaves them as they are."""

    def __init__(self, learner: Learner) -> None:
        super().__init__()
        self.learner = learner

    def update(self, table: Table, rows: Array) -> None:
        """Learns from a rollout's trainable rows, before the objective does."""

    def reward(self, table: Table, rows: Array, from_env: Array) -> Array:
        return from_env
