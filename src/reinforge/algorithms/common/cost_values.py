"""The values of costs, for an actor-critic that learns from its latest rollout."""

from collections.abc import Callable

import numpy as np
from torch import Tensor, nn

from reinforge.algorithms.common.costs import CostUnits, lagrangian, step_costs
from reinforge.capture.named import Tensors, masked_mean
from reinforge.data.table import Table
from reinforge.learner import Learner
from reinforge.policy.networks.layers import linear
from reinforge.policy.statistics import RunningMeanStd
from reinforge.spaces.leaves import Array

COST_TARGET = "cost/target"

Advantages = Callable[[Table, Array, Array], tuple[Array, Array]]


class CostValues(nn.Module):
    """Adds an output for each constraint to the critic, and takes the costs' advantages off the reward's."""

    def __init__(self, learner: Learner, features: int, gamma: float) -> None:
        super().__init__()
        self._learner = learner
        self._count = len(learner.demands.costs)
        self.output = linear(features, self._count, learner.policy.spec.network.for_critic(), gain=0.01)
        self.costs = CostUnits(self._count, gamma)
        # These cover the whole run. Once the policy avoids a cost, its recent advantages alone would be noise.
        self.advantages = RunningMeanStd((1 + self._count,))

    def estimates(self, features: Tensor) -> Tensors:
        """Returns a column with the values of each cost, given the critic's features."""
        return {f"cost/{number}": values for number, values in enumerate(self.output(features).unbind(-1))}

    def loss(self, features: Tensor, minibatch: Tensors) -> Tensor:
        return masked_mean((self.output(features) - minibatch[COST_TARGET]).square().sum(-1), minibatch["valid"])

    def penalised(self, table: Table, advantage: Array, advantages_of: Advantages) -> Array:
        """Returns the Lagrangian's advantages [rows], and adds the costs' value targets to the table."""
        trainable = table.trainable
        costs = step_costs(table)
        self.costs.update(costs)
        arriving = np.zeros((self._count, len(table)), np.float32)
        arriving[:, table["next"][trainable]] = (costs / self.costs.units.numpy(force=True)).T
        columns = [advantage]
        targets = []
        for number, cost in enumerate(arriving):
            value = table[f"cost/{number}"]
            of_cost, correction = advantages_of(table, cost, value)
            columns.append(of_cost)
            targets.append(value + correction)
        table[COST_TARGET] = np.stack(targets, 1)
        both = np.stack(columns, 1)
        self.advantages.update(both[trainable])
        sizes = self.advantages.deviation.numpy(force=True)
        multipliers = self._learner.multipliers.numpy(force=True)
        return lagrangian(advantage, both[:, 1:] * sizes[0] / sizes[1:], multipliers).astype(np.float32)
