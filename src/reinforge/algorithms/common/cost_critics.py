"""The action values of costs, for an actor-critic that learns from replay."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from reinforge.algorithms.common.costs import CostUnits, lagrangian, step_costs
from reinforge.algorithms.common.critics import Target
from reinforge.algorithms.common.demonstrations import DEMONSTRATED
from reinforge.algorithms.common.sampling import Bootstrapping
from reinforge.capture.named import Tensors
from reinforge.data.replay.sequences import COSTS
from reinforge.data.table import Table
from reinforge.learner import Learner
from reinforge.learner.batch import Batch
from reinforge.policy.critics import Critics
from reinforge.policy.networks.joint import ActionDistribution

Expectation = Callable[[Critics, Tensor, ActionDistribution], tuple[Tensor, Tensor]]
"""Returns a critic's expected values under a distribution, and that distribution's entropy."""


def advantage_size(under_policy: Tensor, of_replayed: Tensor, batch: Batch) -> Tensor:
    """Returns how much the choice of action matters to a critic, given two values [length, batch] of each state."""
    return torch.sqrt(batch.mean((under_policy - of_replayed).square()) + 1e-12).detach()


class CostCritics(nn.Module):
    """A critic for each constraint, with its target network."""

    def __init__(self, settings: Bootstrapping, learner: Learner, expected: Expectation, tau: float) -> None:
        super().__init__()
        self._learner = learner
        self._expected = expected
        self._critics = [Critics(learner.policy, 1) for _ in learner.demands.costs]
        self._targets = [Target(critic, tau, settings.target_update_every) for critic in self._critics]
        self.networks = nn.ModuleList([*self._critics, *self._targets])
        self.costs = CostUnits(len(self._critics), settings.gamma)
        self.minimize = learner.minimizer(
            self.loss,
            list(self._critics),
            settings.learning_rate,
            max_grad_norm=settings.max_grad_norm,
            name="cost_critic",
            after=self._follow,
        )

    def _follow(self) -> None:
        for target in self._targets:
            target.follow()

    def observe(self, table: Table) -> None:
        """Takes a rollout, whose costs set the critics' units."""
        self.costs.update(step_costs(table))

    def loss(self, minibatch: Tensors) -> tuple[Tensor, Tensors]:
        policy = self._learner.policy
        batch = Batch(minibatch, policy)
        costs = minibatch[COSTS] / self.costs.units
        with torch.no_grad():
            following = policy.head(batch.bootstrap(policy.body), batch.bootstrap_mask)
        errors = []
        for critic, target, cost in zip(self._critics, self._targets, costs.unbind(-1), strict=True):
            with torch.no_grad():
                later = self._expected(target.network, batch.bootstrap(target.network.body, critic=True), following)[0]
            value = critic(batch.now(critic.body, critic=True), minibatch)[0, ..., 0]
            errors.append(0.5 * (value - cost - minibatch["discount"] * later[0, ..., 0]).square())
        if DEMONSTRATED in minibatch:
            # A dataset does not say what its steps have cost.
            batch = Batch(minibatch | {"valid": batch.valid & ~minibatch[DEMONSTRATED]}, policy)
        return batch.weighted_mean(torch.stack(errors).sum(0)), {}

    def penalised(self, value: Tensor, size: Tensor, batch: Batch, distribution: ActionDistribution) -> Tensor:
        """Returns the Lagrangian [length, batch] of the reward's `value`, whose advantages have this `size`."""
        costs = []
        for critic in self._critics:
            with torch.no_grad():
                features = batch.now(critic.body, critic=True)
            with critic.judging():
                cost = self._expected(critic, features, distribution)[0][0, ..., 0]
                with torch.no_grad():
                    replayed = critic(features, batch.columns)[0, ..., 0]
            costs.append(cost * size / advantage_size(cost, replayed, batch))
        return lagrangian(value, torch.stack(costs, -1), self._learner.multipliers)
