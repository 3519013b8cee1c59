"""Keeps several learners in step, whatever their algorithm does and however unequal their data."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from reinforge.core.errors import ReinforgeError

Result = TypeVar("Result")
_FINISHED = 2**31
# In one exchange, a learner sends at most this to all others together. Beyond it, bandwidth matters more than delay.
_MOST_BYTES = 2**18


class LinkBroken(ReinforgeError):
    """A learner cannot reach the others. Its arguments are its rank and the cause."""


class LearnerGroup:
    """The learners of one run, in PyTorch's default process group.

    Learners add up their terms and then apply the same update. As they may have different numbers of minibatches, each
    tells the others which sum it wants next, and the lowest is taken. A learner that wanted another one, or has run
    out of data, contributes zeros and still applies the update.

    Small terms travel with that message, so their sum takes one exchange. Others follow in an all-reduce.
    """

    def __init__(self) -> None:
        self.rank = distributed.get_rank()
        self.size = distributed.get_world_size()
        self._sums: list[tuple[Tensor, Callable[[], Any]]] = []
        self._room = 0

    def add_sum(self, terms: Tensor, then: Callable[[], Result]) -> Callable[[], Result]:
        """Returns a function that sums `terms` in place over all learners and then calls `then`.

        All learners must register their sums in the same order.
        """
        self._sums.append((terms, then))
        if self._is_small(terms):
            self._room = max(self._room, -(-terms.nbytes // 8))
        return partial(self._take_part, len(self._sums) - 1)

    def _is_small(self, terms: Tensor) -> bool:
        return terms.is_cpu and terms.nbytes * (self.size - 1) <= _MOST_BYTES

    def _communicate(self, operation: Callable[..., Any], *arguments: Any) -> None:
        try:
            operation(*arguments)
        except RuntimeError as error:
            raise LinkBroken(self.rank, f"it cannot reach the others ({error}).") from None

    def _exchange(self, wanted: int) -> Tensor:
        """Returns each learner's message [learners, 1 + room]: the sum that it wants, and then its terms if small."""
        message = torch.zeros(1 + self._room, dtype=torch.int64, device="cpu")
        message[0] = wanted
        if wanted != _FINISHED and self._is_small(terms := self._sums[wanted][0]):
            _terms_in(message, terms).copy_(terms)
        sent = message.repeat(self.size, 1)
        received = torch.empty_like(sent)
        # An all-gather would pass the messages round a ring, with a delay at each learner.
        self._communicate(distributed.all_to_all_single, received, sent)
        return received

    def _take_part(self, wanted: int) -> Any:
        while True:
            messages = self._exchange(wanted)
            wishes = messages[:, 0].tolist()
            agreed = min(wishes)
            if agreed == _FINISHED:
                return None
            terms, then = self._sums[agreed]
            if self._is_small(terms):
                terms.zero_()
                # All add in the same order, and so get the same bits.
                for wish, message in zip(wishes, messages, strict=True):
                    if wish == agreed:
                        terms += _terms_in(message, terms)
            else:
                if agreed != wanted:
                    terms.zero_()
                self._communicate(distributed.all_reduce, terms)
            result = then()
            if agreed == wanted:
                return result

    def join(self) -> None:
        """Takes part in the other learners' sums until all of them have called this."""
        self._take_part(_FINISHED)

    def copy_from_first(self, tensors: list[Tensor]) -> None:
        """Overwrites each tensor with the first learner's. All learners must call it together."""
        if not tensors:
            return
        # As bytes, tensors of any dtype go in one message.
        packed = torch.cat([tensor.reshape(-1).view(torch.uint8).to(tensors[0].device) for tensor in tensors])
        self._communicate(distributed.broadcast, packed, 0)
        for tensor, own in zip(tensors, packed.split_with_sizes([tensor.nbytes for tensor in tensors]), strict=True):
            tensor.data.copy_(own.clone().view(tensor.dtype).view_as(tensor))


def _terms_in(message: Tensor, like: Tensor) -> Tensor:
    return message[1:].view(like.dtype)[: like.numel()].view_as(like)
