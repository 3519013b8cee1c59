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

    Learners synchronise by all-reduce and then apply the same update. As they may have different numbers of
    minibatches, they first agree on which all-reduce comes next. A learner that wanted another one, or has run out of
    data, contributes zeros and still applies the update.
    """

    def __init__(self) -> None:
        self.rank = distributed.get_rank()
        self.size = distributed.get_world_size()
        self._sums: list[tuple[Tensor, Callable[[], Any]]] = []
        self._next_sum = torch.zeros(1, dtype=torch.int64)

    def add_sum(self, terms: Tensor, then: Callable[[], Result]) -> Callable[[], Result]:
        """Returns a function that sums `terms` in place over all learners and then calls `then`.

        All learners must register their sums in the same order.
        """
        self._sums.append((terms, then))
        return partial(self._take_part, len(self._sums) - 1)

    def _take_part(self, wanted: int) -> Any:
        while True:
            distributed.all_reduce(self._next_sum.fill_(wanted), distributed.ReduceOp.MIN)
            agreed = int(self._next_sum)
            if agreed == _FINISHED:
                return None
            terms, then = self._sums[agreed]
            if agreed != wanted:
                terms.zero_()
            distributed.all_reduce(terms)
            result = then()
            if agreed == wanted:
                return result

    def join(self) -> None:
        """Takes part in the other learners' all-reduces until all of them have called this."""
        self._take_part(_FINISHED)

    def copy_from_first(self, tensors: list[Tensor]) -> None:
        """Overwrites each tensor with the first learner's. All learners must call it together."""
        for tensor in tensors:
            distributed.broadcast(tensor, 0)
