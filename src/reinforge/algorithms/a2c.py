"""Advantage actor-critic: the synchronous form of Mnih et al. 2016."""

from torch import Tensor

from reinforge.algorithms.common.on_policy import ActorCritic, OnPolicy
from reinforge.capture.named import Tensors, masked_mean
from reinforge.core.registry import register
from reinforge.core.schedules import Rate, Schedule
from reinforge.core.settings import Count
from reinforge.data.table import Table
from reinforge.learner import Learner


@register("algorithm", "a2c")
class A2C(OnPolicy):
    """Advantage actor-critic. It takes one pass of plain policy gradients over each short rollout."""

    learning_rate: Rate = Schedule(start=3e-3, end=0)
    rollout_length: Count = 8
    minibatch_size: Count = 4096
    normalize_advantages: bool = False

    def build(self, learner: Learner) -> "A2CObjective":
        return A2CObjective(self, learner)


class A2CObjective(ActorCritic):
    """Minimises the policy-gradient loss plus the critic's squared error, less an entropy bonus."""

    def loss(self, minibatch: Tensors) -> tuple[Tensor, Tensors]:
        valid = minibatch["valid"]
        distribution, features = self.evaluate(minibatch)
        policy_loss = -masked_mean(distribution.log_prob(minibatch) * minibatch["advantage"], valid)
        value_loss = masked_mean((self.value_of(features) - minibatch["target"]).square(), valid)
        entropy = masked_mean(distribution.entropy(minibatch), valid)
        loss = policy_loss + self.value_coef * value_loss - self.entropy_coef * entropy
        results = {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}
        return self.with_demands(loss, results, minibatch, distribution, features)

    def update(self, table: Table) -> None:
        for minibatches in self.epochs(table, 1):
            self.learner.minimize(minibatches, self.minimize)
