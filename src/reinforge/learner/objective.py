"""The two things that an algorithm builds for a learner: its objective and its reward model."""

from typing import Generic

from torch import nn

from reinforge.capture.named import Tensors
from reinforge.data.table import Table
from reinforge.learner.batch import NEXT, Batch, RolloutBatch
from reinforge.learner.learner import AnyPolicy, Learner
from reinforge.policy import NetworkPolicy
from reinforge.policy.policy import DeployedCritic
from reinforge.spaces.leaves import Array


class Objective(nn.Module, Generic[AnyPolicy]):
    """An algorithm's losses and its networks other than the policy. All that it holds is saved with the run."""

    def __init__(self, learner: Learner[AnyPolicy]) -> None:
        super().__init__()
        self.learner = learner
        """The learner, which provides minimizers, minibatches, rewards and schedules."""

    @property
    def policy(self) -> AnyPolicy:
        """The policy that is being trained."""
        return self.learner.policy

    def update(self, table: Table) -> None:
        """Learns from one rollout. A subclass must define it."""
        raise NotImplementedError

    def imitate(self) -> None:
        """Brings the policy nearer to its teacher, after an `update`. An algorithm that takes one defines it."""
        raise NotImplementedError

    def deployed_critic(self) -> DeployedCritic | None:
        """Returns the critic whose values an actor reports, if there is one."""
        return None

    def batch_of(self: "Objective[NetworkPolicy]", minibatch: Tensors) -> Batch:
        """Returns the view of a minibatch that added losses get."""
        if f"{NEXT}reward" in minibatch:
            return RolloutBatch(minibatch, self.policy)
        return Batch(minibatch, self.policy)


class RewardModel(nn.Module):
    """Turns the env's rewards into those that are learned from. This base class leaves them as they are."""

    def __init__(self, learner: Learner) -> None:
        super().__init__()
        self.learner = learner

    def update(self, table: Table, rows: Array) -> None:
        """Learns from a rollout's trainable rows, before the objective does."""

    def reward(self, table: Table, rows: Array, from_env: Array) -> Array:
        """Returns the reward [rows] to learn from after each of these rows, given the env's scaled ones."""
        return from_env
