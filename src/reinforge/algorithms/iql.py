"""Implicit Q-Learning (Kostrikov et al. 2022)."""

from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor

from reinforge.algorithms.common.critics import Critics, Target
from reinforge.algorithms.common.offline import Offline, advantage_weights
from reinforge.algorithms.common.sampling import Bootstrapping, ReplayObjective
from reinforge.algorithms.sac import refuse_hybrid
from reinforge.capture.named import Tensors
from reinforge.core.contract import AgentSpec
from reinforge.core.parts import register
from reinforge.core.schedules import Rate, Schedule
from reinforge.core.settings import Count
from reinforge.core.spaces import Arrays
from reinforge.learner import Learner
from reinforge.learner.batch import Batch


@register("algorithm", "iql")
class IQL(Offline, Bootstrapping):
    """Values only actions that are in the data, leans toward the better of them, and clones those."""

    fixes_distribution: ClassVar[bool] = False

    learning_rate: Rate = Schedule(start=1e-3, end=0)
    critics: Count = 2
    """The lowest of their values counts."""
    expectile: float = Field(0.8, gt=0, lt=1)
    """0.5 values the data's own policy, and near 1 the best that it contains."""
    beta: Rate = 2.0
    """How strongly better actions are preferred in cloning. 0 is plain cloning."""

    def check_agent(self, agent: AgentSpec) -> None:
        refuse_hybrid(self.label, agent)

    def build(self, learner: Learner) -> "IQLObjective":
        return IQLObjective(self, learner)


def expectile_loss(error: Tensor, expectile: float) -> Tensor:
    """Equation 5."""
    return torch.where(error < 0, 1 - expectile, expectile) * error.square()


class IQLObjective(ReplayObjective):
    def __init__(self, settings: IQL, learner: Learner) -> None:
        super().__init__(learner, settings.source(learner, settings.sequences(learner)), settings.minibatch_size)
        policy, self._expectile = learner.policy, settings.expectile
        settings.require_density(policy)
        self.critics, self.value = Critics(policy, settings.critics), Critics(policy, 1, of_action=False)
        self.target = Target(self.critics, settings.tau, settings.target_update_every)
        self.beta = learner.schedule("beta", settings.beta)
        rate, norm = settings.learning_rate, settings.max_grad_norm
        self.minimize = learner.minimizer(
            self.loss, [policy, self.critics, self.value], rate, max_grad_norm=norm, after=self.target.follow
        )

    def loss(self, minibatch: Tensors) -> tuple[Tensor, Tensors]:
        """Each of the three terms reaches only its own network."""
        batch, trailing = Batch(minibatch, self.policy), self.target.network
        with torch.no_grad():
            target = batch.target(self.value.outputs(batch.bootstrap(self.value.body, critic=True))[0])
            worth = trailing(batch.now(trailing.body, critic=True), minibatch).amin(0)
        advantage = (worth - self.value.outputs(batch.now(self.value.body, critic=True))[0]).squeeze(-1)
        values = self.critics(batch.now(self.critics.body, critic=True), minibatch)
        log_prob = self.policy.head(batch.now(self.policy.body), batch.mask).log_prob(minibatch)
        terms = {
            "value_loss": batch.mean(expectile_loss(advantage, self._expectile)),
            "critic_loss": batch.mean((values - target).square().sum((0, -1))),
            "policy_loss": -batch.mean(advantage_weights(advantage, self.beta, batch) * log_prob),
        }
        return torch.stack(list(terms.values())).sum(), terms | {"q_value": batch.mean(worth.squeeze(-1))}

    def learn(self, minibatch: Arrays) -> None:
        self.minimize(minibatch)
