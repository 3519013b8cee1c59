"""Keeps several learners in step, whatever their algorithm does and however unequal their data."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

Result = TypeVar("Result")
_FINISHED = 2**31


class LearnerGroup:
    """The learners of one run, in PyTorch's default process group.

    All that they do together is a sum, followed by the same change everywhere. Before each they agree on which sum
    is next. A learner that wanted another, or has run out of data, adds zeros and makes the change all the same.
    """

    def __init__(self) -> None:
        self.rank, self.size = distributed.get_rank(), distributed.get_world_size()
        self._sums: list[tuple[Tensor, Callable[[], Any]]] = []
        self._wish = torch.zeros(1, dtype=torch.int64)

    def add_sum(self, terms: Tensor, then: Callable[[], Result]) -> Callable[[], Result]:
        """A function that sums `terms` in place over all learners, and calls `then`. All add theirs in one order."""
        self._sums.append((terms, then))
        return partial(self._take_part, len(self._sums) - 1)

    def _take_part(self, wanted: int) -> Any:
        while True:
            distributed.all_reduce(self._wish.fill_(wanted), distributed.ReduceOp.MIN)
            if (agreed := int(self._wish)) == _FINISHED:
                return None
            terms, then = self._sums[agreed]
            distributed.all_reduce(terms if agreed == wanted else terms.zero_())
            result = then()
            if agreed == wanted:
                return result

    def join(self) -> None:
        """Follows the others until all have called this."""
        self._take_part(_FINISHED)

    def copy_from_first(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            distributed.broadcast(tensor, 0)
