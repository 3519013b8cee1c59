"""Implicit Q-Learning (Kostrikov et al. 2022)."""

from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor

from reinforge.algorithms.common.critics import Target
from reinforge.algorithms.common.offline import Offline, ValueLimit, advantage_weights
from reinforge.algorithms.common.sampling import Bootstrapping, ReplayObjective
from reinforge.algorithms.sac import refuse_hybrid
from reinforge.capture.named import Tensors
from reinforge.core.registry import register
from reinforge.core.schedules import Rate, Schedule
from reinforge.core.settings import Count
from reinforge.data.table import Table
from reinforge.learner import Learner
from reinforge.learner.batch import Batch
from reinforge.learner.minimizer import Minimizer
from reinforge.policy.critics import Critics
from reinforge.policy.policy import DeployedCritic
from reinforge.policy.values import action_critic
from reinforge.spaces import AgentSpec


@register("algorithm", "iql")
class IQL(Offline, Bootstrapping):
    """Implicit Q-learning. It evaluates only actions that are in the data, and clones those with a high advantage."""

    fixes_distribution: ClassVar[bool] = False

    learning_rate: Rate = Schedule(start=1e-3, end=0)
    critics: Count = 2
    """The number of Q-networks. The lowest of their values is used."""
    expectile: float = Field(0.8, gt=0, lt=1)
    """The expectile that the state value fits. 0.5 evaluates the data's policy, and near 1 the best actions in it."""
    beta: Rate = 2.0
    """How strongly actions with a high advantage are preferred in cloning. With 0, this is plain cloning."""

    def check_agent(self, agent: AgentSpec) -> None:
        refuse_hybrid(self.label, agent)

    def build(self, learner: Learner) -> "IQLObjective":
        return IQLObjective(self, learner)


def expectile_loss(error: Tensor, expectile: float) -> Tensor:
    """Returns the asymmetric squared error of equation 5."""
    return torch.where(error < 0, 1 - expectile, expectile) * error.square()


class IQLObjective(ReplayObjective):
    """Trains the state value, the Q-networks and the policy in one gradient step."""

    priorities = None

    highest_value: Tensor

    def __init__(self, settings: IQL, learner: Learner) -> None:
        super().__init__(learner, settings.source(learner), settings.minibatch_size)
        policy = learner.policy
        self._expectile = settings.expectile
        settings.require_density(policy)
        self.critics = Critics(policy, settings.critics)
        self.value = Critics(policy, 1, of_action=False)
        self.target = Target(self.critics, settings.tau, settings.target_update_every)
        self.beta = learner.schedule("beta", settings.beta)
        self._limit = ValueLimit(learner, settings.gamma)
        self.register_buffer("highest_value", torch.tensor(torch.inf, device=policy.device), persistent=False)
        rate = settings.learning_rate
        norm = settings.max_grad_norm
        self.minimize = learner.minimizer(
            self.loss, [policy, self.critics, self.value], rate, max_grad_norm=norm, after=self.target.follow
        )

    def deployed_critic(self) -> DeployedCritic:
        return action_critic(self.critics)

    def update(self, table: Table) -> None:
        # No step starts from a final observation, so its value is extrapolated, and could feed on itself.
        # Where last steps are missing instead, a bound would only hide that they are not learned.
        if not self._limit.lacks_finals:
            self.highest_value.fill_(self._limit.largest_return / self.policy.reward_scale)
        super().update(table)

    def loss(self, minibatch: Tensors) -> tuple[Tensor, Tensors]:
        """Sums three losses, each of which has a gradient only for its own network."""
        batch = Batch(minibatch, self.policy)
        target_critics = self.target.network
        with torch.no_grad():
            following = self.value.outputs(batch.bootstrap(self.value.body, critic=True))[0]
            target = batch.target(torch.minimum(following, self.highest_value).maximum(-self.highest_value))
            q_value = target_critics(batch.now(target_critics.body, critic=True), minibatch).amin(0)
        advantage = (q_value - self.value.outputs(batch.now(self.value.body, critic=True))[0]).squeeze(-1)
        values = self.critics(batch.now(self.critics.body, critic=True), minibatch)
        log_prob = self.policy.head(batch.now(self.policy.body), batch.mask).log_prob(minibatch)
        terms = {
            "value_loss": batch.mean(expectile_loss(advantage, self._expectile)),
            "critic_loss": batch.mean((values - target).square().sum((0, -1))),
            "policy_loss": -batch.mean(advantage_weights(advantage, self.beta, batch) * log_prob),
        }
        return torch.stack(list(terms.values())).sum(), terms | {"q_value": batch.mean(q_value.squeeze(-1))}

    def minimizers_of(self, update: int) -> tuple[Minimizer, ...]:
        return (self.minimize,)
