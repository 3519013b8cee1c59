"""Minibatches that are gathered together, so that one native call can learn from them all."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from reinforge.core.errors import SettingsError
from reinforge.spaces.leaves import Array

Learned = Callable[[Array | Tensor], None]
"""Takes the errors [length, batch] of a sampled minibatch, and sets the priorities of its steps."""


class Minibatch(dict[str, Any]):
    """The columns of one minibatch, as arrays or, on a GPU, as tensors."""

    learned: Learned | None = None


@dataclass(slots=True)
class Stack:
    """Several minibatches of one shape. Each column is [minibatches, ...]."""

    columns: dict[str, Any]
    learned: list[Learned] | None = None
    """One for each minibatch, if replay is prioritised."""

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def __iter__(self) -> Iterator[Minibatch]:
        for index in range(len(self)):
            minibatch = Minibatch({name: column[index] for name, column in self.columns.items()})
            if self.learned:
                minibatch.learned = self.learned[index]
            yield minibatch

    def part(self, start: int, stop: int) -> "Stack":
        """Returns the minibatches from `start` to before `stop`."""
        if stop - start == len(self):
            return self
        columns = {name: column[start:stop] for name, column in self.columns.items()}
        return Stack(columns, self.learned and self.learned[start:stop])


class Minibatches(Iterator[Minibatch]):
    """An iterator of minibatches, which can also give those that are left in stacks."""

    def __init__(self, stacks: Iterable[Stack]) -> None:
        self._stacks = iter(stacks)
        self._begun: Iterator[Minibatch] = iter(())

    def __next__(self) -> Minibatch:
        while (minibatch := next(self._begun, None)) is None:
            self._begun = iter(next(self._stacks))
        return minibatch

    def stacks(self) -> Iterator[Stack]:
        """Yields the minibatches that have not been taken yet."""
        yield from stacks_in(self._begun)
        yield from self._stacks


def learned_of(minibatch: Mapping[str, Any]) -> Learned | None:
    """Returns the function that sets a minibatch's priorities, if replay is prioritised."""
    if isinstance(minibatch, Minibatch):
        return minibatch.learned
    if "weight" in minibatch:
        raise SettingsError("algorithm: priorities need the very minibatch that `sample` gave. Change that in place.")
    return None


def stacks_in(minibatches: Iterable[Mapping[str, Any]]) -> Iterator[Stack]:
    """Yields minibatches in stacks, which hold just one each unless they were gathered together."""
    if isinstance(minibatches, Minibatches):
        yield from minibatches.stacks()
        return
    for minibatch in minibatches:
        learned = getattr(minibatch, "learned", None)
        yield Stack({name: column[None] for name, column in minibatch.items()}, [learned] if learned else None)
