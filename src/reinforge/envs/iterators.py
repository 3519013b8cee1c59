"""Counts what an env takes from an iterator over its data, so that a resumed run can go on from the same place."""

import inspect
import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any, Self

_KINDS: tuple[type, ...] = (
    itertools.cycle,
    itertools.count,
    enumerate,
    zip,
    type(iter([])),
    type(iter(())),
    type(iter(range(0))),
)
_MOST_KEPT = 10_000


def is_over_data(value: Any) -> bool:
    """Returns whether the value is a generator function's result or one of Python's iterators over data."""
    return type(value) in _KINDS or inspect.isgenerator(value)


class CountedIterator:
    """Takes the place of an env's iterator. It can skip ahead, and go back as far as the latest `mark`."""

    def __init__(self, items: Iterator[Any]) -> None:
        self._items = items
        self.count = 0
        self._taken: deque[Any] = deque(maxlen=_MOST_KEPT)
        self._put_back: list[Any] = []

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._items, name)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        item = self._put_back.pop() if self._put_back else next(self._items)
        self._taken.append(item)
        self.count += 1
        return item

    def mark(self) -> None:
        """Forgets the items taken so far, so that `move_to` can go back no further than here."""
        self._taken.clear()

    def move_to(self, count: int) -> None:
        """Puts items back or skips them until `count` have been taken, as far as that is possible."""
        while self.count > count and self._taken:
            self._put_back.append(self._taken.pop())
            self.count -= 1
        for _ in itertools.islice(self, max(count - self.count, 0)):
            self.mark()
