"""What PPO and SAC share for constraints: the costs of a table's steps, their unit, and the Lagrangian's sum."""

from typing import TypeVar

import numpy as np
from torch import Tensor

from reinforge.data.table import Table
from reinforge.policy.statistics import RunningMeanStd
from reinforge.spaces.leaves import Array
from reinforge.spaces.step_infos import SPENT

# The unit is that of a return over at most this many steps.
_LONGEST_HORIZON = 100

Values = TypeVar("Values", Array, Tensor)


def step_costs(table: Table) -> Array:
    """Returns what the action of each trainable row has cost, as [rows, constraints]."""
    rows = np.flatnonzero(table.trainable)
    costs: Array = table[SPENT][table["next"][rows]] - table[SPENT][rows]
    return costs


class CostUnits(RunningMeanStd):
    """Statistics of each step's costs. A critic learns costs in a unit that makes their discounted sums about 1."""

    def __init__(self, count: int, gamma: float) -> None:
        super().__init__((count,))
        self._steps = 1 / max(1 - gamma, 1 / _LONGEST_HORIZON)

    @property
    def units(self) -> Tensor:
        """One for each constraint. Before any step has cost something, it is 1."""
        squares = self._steps * self.variance + (self._steps * self.mean).square()
        return (squares + (squares == 0)).sqrt().float()


def lagrangian(reward: Values, costs: Values, multipliers: Values) -> Values:
    """Returns the value [...] of a reward [...] less its costs [..., constraints] (Stooke et al. 2020, eq. 16).

    The division keeps its size the same, however large the multipliers grow.
    """
    mixed: Values = (reward - (costs * multipliers).sum(-1)) / (1 + multipliers.sum())
    return mixed
