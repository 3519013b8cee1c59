"""The parallelised Q-network (Gallici et al. 2025): Q-learning from many envs, without replay or a target network."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from reinforge.algorithms.common.base import Algorithm
from reinforge.algorithms.common.returns import arriving_rewards, generalized_advantages
from reinforge.algorithms.dqn import QNetwork
from reinforge.capture.named import Tensors, masked_mean
from reinforge.core.parts import ExplorationPart, Part
from reinforge.core.registry import register
from reinforge.core.schedules import Rate, Schedule
from reinforge.core.settings import Count, Fraction, Positive
from reinforge.data.table import Table
from reinforge.learner import Learner, Objective
from reinforge.spaces.leaves import Leaf, choices


@register("algorithm", "pqn")
class PQN(Algorithm):
    """Q-learning on the latest rollout of many envs. Layer normalisation keeps it stable without a target network."""

    default_num_envs: ClassVar[int] = 32
    default_network: ClassVar[dict[str, Any]] = {
        "hidden": (128, 128),
        "activation": "relu",
        "initialization": "pytorch",
        "norm": "layer",
    }
    has_critic: ClassVar[bool] = False
    fixes_distribution: ClassVar[bool] = True

    learning_rate: Rate = Schedule(start=5e-4, end=0)
    rollout_length: Count = 32
    minibatch_size: Count = 128
    max_grad_norm: Positive | None = 10.0
    exploration: ExplorationPart = Part("exploration", "epsilon_greedy")
    epochs: Count = 4
    """The number of passes over each rollout."""
    q_lambda: Fraction = 0.65
    """The lambda of the Q(lambda) target. 0 gives one-step Q-learning, and 1 the exploring policy's returns."""

    def distribution_for(self, leaf: Leaf) -> Part:
        if not choices(leaf.space):
            raise self.misfit(leaf, "discrete actions")
        # These settings equal DQN's, so that either can start from the other's policy.
        return Part("distribution", "q_values", {"dueling": False, "quantiles": 1})

    def build(self, learner: Learner) -> "PQNObjective":
        return PQNObjective(self, learner)


class PQNObjective(Objective):
    """Regresses the value of each action taken on its Q(lambda) return, which is computed once for each rollout."""

    def __init__(self, settings: PQN, learner: Learner) -> None:
        super().__init__(learner)
        self._settings = settings
        policy = learner.policy
        # The tuple keeps the policy's layers from being registered as submodules, and so from being saved twice.
        self._network = (QNetwork(policy.body, policy.head),)
        self._best_values = learner.capture(self.best_values, "values")
        self.minimize = learner.minimizer(
            self.loss, [policy], settings.learning_rate, max_grad_norm=settings.max_grad_norm
        )

    def _value_of(self, features: Tensor, action: Tensors) -> Tensor:
        return self._network[0].value_of(features, action).squeeze(-1)

    def best_values(self, sequences: Tensors) -> Tensors:
        """Returns the column `value` [length, batch]: that of the best legal action in each row."""
        features = self.policy.features(sequences, sequences)[0]
        return {"value": self._value_of(features, self.policy.head(features, sequences.get("mask")).mode())}

    def add_targets(self, table: Table) -> None:
        """Adds the returns R = r + gamma * (lambda * R(next) + (1 - lambda) * max Q(next)) of Peng and Williams 1996.

        R - max Q follows the same recursion as GAE does, with max Q for the value.
        """
        settings = self._settings
        self.learner.add_columns(table, self._best_values, settings.minibatch_size)
        reward = arriving_rewards(self.learner, table)
        excess = generalized_advantages(
            table["next"], reward, table["terminated"], table["value"], settings.gamma, settings.q_lambda
        )
        table["target"] = table["value"] + excess

    def loss(self, minibatch: Tensors) -> tuple[Tensor, Tensors]:
        value = self._value_of(self.policy.features(minibatch, minibatch)[0], minibatch)
        valid = minibatch["valid"]
        loss = 0.5 * masked_mean(torch.square(value - minibatch["target"]), valid)
        return loss, {"q_value": masked_mean(value, valid)}

    def update(self, table: Table) -> None:
        if not table.trainable.any():
            return
        self.add_targets(table)
        for minibatches in self.learner.epochs(table, ["target"], self._settings.minibatch_size, self._settings.epochs):
            self.learner.minimize(minibatches, self.minimize)
