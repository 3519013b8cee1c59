"""Behaviour cloning, and MARWIL (Wang et al. 2018), which gives the better actions more weight."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
from pydantic import model_validator
from torch import Tensor, nn

from reinforge.algorithms.common.base import Algorithm
from reinforge.algorithms.common.offline import DatasetSource, Offline, advantage_weights
from reinforge.algorithms.common.returns import arriving_rewards, generalized_advantages
from reinforge.algorithms.common.sampling import BatchSource, ReplayObjective
from reinforge.capture.named import Tensors
from reinforge.core.registry import register
from reinforge.core.schedules import Rate, Schedule
from reinforge.core.settings import Count
from reinforge.data.table import Table
from reinforge.learner import Learner
from reinforge.learner.batch import Batch
from reinforge.learner.minimizer import Minimizer
from reinforge.policy.critics import Critics


class Cloning(Offline):
    """The settings that behaviour cloning and MARWIL share."""

    # The network is the same as PPO's, so that PPO can go on training a cloned policy.
    default_network: ClassVar[dict[str, Any]] = Algorithm.default_network

    learning_rate: Rate = Schedule(start=1e-3, end=0)
    entropy_coef: Rate = 0.0
    """The weight of the entropy bonus."""

    def source(self, learner: Learner, columns: Sequence[str] = (), critic: bool = True) -> BatchSource:
        sequences = learner.sequences(columns, self.reward_steps, self.burn_in, critic)
        return DatasetSource(learner, sequences, last_steps=True)


@register("algorithm", "bc")
class BC(Cloning):
    """Behaviour cloning. It maximises the likelihood of the dataset's actions."""

    ranks_by_validation_loss: ClassVar[bool] = True
    reads_rewards: ClassVar[bool] = False
    has_critic: ClassVar[bool] = False

    microbatch_size: Count = 16
    """The number of conversations that go through a language model at once. Their gradients add up to a minibatch's."""

    @model_validator(mode="after")
    def _ignores_rewards(self) -> Self:
        self.refuse_changed(["gamma", "scale_rewards"], "does not apply to BC, which ignores rewards")
        return self

    def build(self, learner: Learner) -> "CloningObjective":
        return CloningObjective(self, learner, self.source(learner, critic=False))


@register("algorithm", "marwil")
class MARWIL(Cloning):
    """Behaviour cloning in which each action is weighted by the exponential of its advantage."""

    beta: Rate = 1.0
    """How strongly actions with a high advantage are preferred. With 0, this is plain cloning."""

    def build(self, learner: Learner) -> "MARWILObjective":
        return MARWILObjective(self, learner)


class CloningObjective(ReplayObjective):
    """Minimises the negative log-likelihood of the recorded actions."""

    priorities = None

    def __init__(
        self, settings: Cloning, learner: Learner, source: BatchSource, extra: Sequence[nn.Module] = ()
    ) -> None:
        super().__init__(learner, source, settings.minibatch_size)
        settings.require_density(learner.policy)
        self.entropy_coef = learner.schedule("entropy_coef", settings.entropy_coef)
        self.minimize = learner.minimizer(
            self.loss, [learner.policy, *extra], settings.learning_rate, max_grad_norm=settings.max_grad_norm
        )

    def imitation(self, batch: Batch, weights: Tensor | float = 1.0) -> tuple[Tensor, Tensors]:
        """Returns the cloning loss and its metrics, with each step's `weights` [length, batch]."""
        distribution = self.policy.head(batch.now(self.policy.body), batch.mask)
        log_prob = distribution.log_prob(batch.columns)
        entropy = batch.mean(distribution.entropy(batch.columns))
        loss = -batch.mean(weights * log_prob) - self.entropy_coef * entropy
        return loss, {"log_prob": batch.mean(log_prob), "entropy": entropy}

    def loss(self, minibatch: Tensors) -> tuple[Tensor, Tensors]:
        return self.imitation(Batch(minibatch, self.policy))

    def minimizers_of(self, update: int) -> tuple[Minimizer, ...]:
        return (self.minimize,)


class MARWILObjective(CloningObjective):
    """Adds a critic of the Monte Carlo return, whose advantages weight the cloning loss."""

    def __init__(self, settings: MARWIL, learner: Learner) -> None:
        critic = Critics(learner.policy, 1, of_action=False)
        source = settings.source(learner, ["to_go"])
        super().__init__(settings, learner, source, [critic])
        self.critic = critic
        self.beta = learner.schedule("beta", settings.beta)
        self._gamma = settings.gamma

    def update(self, table: Table) -> None:
        if "to_go" not in table.columns:
            # The last step of an episode that was cut off has no row to carry its reward.
            last = np.flatnonzero(~np.isnan(table["last_reward"]))
            earned = self.learner.rewards(table, last, table["last_reward"][last])
            reward = arriving_rewards(self.learner, table)
            reward[last] += self._gamma * earned
            to_go = generalized_advantages(table["next"], reward, table["terminated"], 0 * reward, self._gamma, 1.0)
            to_go[last] = earned
            steps = np.append(to_go[table.trainable], earned)
            table["to_go"] = (to_go - steps.mean()) / (steps.std() + 1e-8)
        super().update(table)

    def loss(self, minibatch: Tensors) -> tuple[Tensor, Tensors]:
        batch = Batch(minibatch, self.policy)
        advantage = minibatch["to_go"] - self.critic.outputs(batch.now(self.critic.body, critic=True))[0, ..., 0]
        loss, results = self.imitation(batch, advantage_weights(advantage, self.beta, batch))
        value_loss = batch.mean(advantage.square())
        return loss + value_loss, results | {"value_loss": value_loss}
