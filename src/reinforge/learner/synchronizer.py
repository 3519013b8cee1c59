"""What several learners share apart from their gradients: statistics, and buffers that no optimiser trains."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from reinforge.core.distributed import LearnerGroup
from reinforge.policy.outliers import AbsurdRewards
from reinforge.policy.statistics import RunningMeanStd
from reinforge.spaces.leaves import Array


class Synchronizer:
    """Exchanges statistics and buffers with the other learners. Without a group, nothing is exchanged."""

    def __init__(self, group: LearnerGroup | None) -> None:
        self._group = group
        self._sums = np.zeros(3)
        if group:
            self._add_up = group.add_sum(torch.from_numpy(self._sums), lambda: None)
        else:
            self._add_up = lambda: None

    def share_statistics(self, parts: nn.Module) -> None:
        """Makes all running statistics in these modules follow the data of all learners."""
        for moments in parts.modules():
            if self._group and isinstance(moments, RunningMeanStd | AbsurdRewards):
                moments.synchronise(self._group)

    def summing(self, size: int, then: Callable[[Array], None]) -> Callable[[Array], None]:
        """Returns a function that adds up its argument over all learners, each of which calls `then` with the sum."""
        if not self._group:
            return then
        sums = np.zeros(size)
        add_up = self._group.add_sum(torch.from_numpy(sums), lambda: then(sums))

        def contribute(terms: Array) -> None:
            sums[:] = terms
            add_up()

        return contribute

    def standardized(self, values: Array, among: Array) -> Array:
        """Standardises `values` by the mean and deviation of `among` on all learners, given two values or more."""
        self._sums[:] = len(among), among.sum(dtype=np.float64), np.square(among, dtype=np.float64).sum()
        self._add_up()
        count, total, squares = self._sums.tolist()
        if count < 2:
            return values
        result: Array = (values - total / count) / (max(squares / count - (total / count) ** 2, 0) ** 0.5 + 1e-8)
        return result

    def wait_for_others(self) -> None:
        if self._group:
            self._group.join()

    def copy_unmerged_buffers(self, policy: nn.Module, objective: nn.Module) -> None:
        """Gives every learner the first one's values of the buffers that cannot be merged."""
        if self._group:
            self._group.copy_from_first(_unmerged_buffers(policy, objective))


def _unmerged_buffers(policy: nn.Module, objective: nn.Module) -> list[Tensor]:
    """Returns the buffers that cannot be merged across learners: those of the user's layers and connectors, and the
    statistics of batch normalisation.
    """
    saved = policy.state_dict().keys()
    buffers = []
    for name, module in policy.named_modules():
        if not isinstance(module, RunningMeanStd):
            buffers += [buffer for key, buffer in module.named_buffers(name, recurse=False) if key in saved]
    for module in objective.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            buffers += module.buffers()
    return buffers
