"""Conservative Q-Learning (Kumar et al. 2020)."""

import math

import torch
from torch import Tensor

from reinforge.algorithms.common.offline import Offline
from reinforge.algorithms.sac import SACObjective, SoftActorCritic
from reinforge.capture.named import Tensors
from reinforge.core.registry import register
from reinforge.core.schedules import Rate
from reinforge.core.settings import Count
from reinforge.learner import Learner
from reinforge.learner.batch import Batch
from reinforge.policy.networks.distributions import ILLEGAL, is_legal
from reinforge.policy.networks.joint import ActionDistribution, total
from reinforge.spaces import AgentSpec


@register("algorithm", "cql")
class CQL(Offline, SoftActorCritic):
    """Conservative Q-learning. It is SAC on a dataset, with a penalty on the values of actions that the data lacks."""

    learning_rate: Rate = 1e-3
    conservative_coef: Rate = 1.0
    """The weight of the conservative penalty, in units of value."""
    sampled_actions: Count = 4
    """For continuous actions, the penalty is estimated from this many random actions and as many from the policy."""

    def check_agent(self, agent: AgentSpec) -> None:
        super().check_agent(agent)
        if agent.mask_size:
            self.refuse_changed(["sampled_actions"], "applies only to continuous actions")

    def build(self, learner: Learner) -> "CQLObjective":
        return CQLObjective(self, learner)


class CQLObjective(SACObjective):
    """Adds to SAC's critic loss the gap between the soft maximum of Q and the Q of the recorded action."""

    # Nothing is explored offline, so future entropy is not part of the target.
    backs_up_entropy = False

    def __init__(self, settings: CQL, learner: Learner) -> None:
        super().__init__(settings, learner)
        self.coef = learner.schedule("conservative_coef", settings.conservative_coef)
        self._samples = settings.sampled_actions

    @property
    def value_bonus(self) -> float:
        """The most by which the penalty raises the value of a recorded action."""
        return float(self.coef)

    def soft_maximum(self, features: Tensor, distribution: ActionDistribution) -> Tensor:
        """Returns log sum_a exp Q(s, a), as [critics, length, batch]. Continuous actions are sampled (appendix F)."""
        if self.discrete:
            return total(
                torch.where(is_legal(distribution.parts[name][1]), values, ILLEGAL).logsumexp(-1).sum(-1)
                for name, values in self.critics.of_each_choice(features).items()
            )
        many = ActionDistribution(
            {
                name: (marginal, parameters.expand(self._samples, *parameters.shape))
                for name, (marginal, parameters) in distribution.parts.items()
            }
        )
        chosen, log_prob = self.sample(many)
        random = many.random(self.learner.noise)
        actions = {name: torch.cat([chosen[name], random[name]]) for name in chosen}
        log_density = torch.cat([log_prob, torch.full_like(log_prob, -math.log(2) * self.policy.head.encoded_size)])
        values = self.critics(features.expand(2 * self._samples, *features.shape), actions).squeeze(-1)
        soft: Tensor = (values - log_density).logsumexp(1) - math.log(2 * self._samples)
        return soft

    def fit(self, batch: Batch, features: Tensor, values: Tensor) -> tuple[Tensor, Tensors]:
        loss, results = super().fit(batch, features, values)
        with torch.no_grad():
            distribution = self.policy.head(batch.now(self.policy.body), batch.mask)
        with self.critics.judging():
            gap = batch.mean((self.soft_maximum(features, distribution) - values.squeeze(-1)).sum(0))
        return loss + self.coef * gap, results | {"conservative_gap": gap}
