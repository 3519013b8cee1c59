"""A table with a capacity, whose newest rows replace its oldest."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from reinforge.core.spaces import Array, Arrays
from reinforge.data.table import Table

_BOOKKEEPING = {
    "stream": np.int64,
    "next": np.int64,
    "previous": np.int64,
    "reward": np.float32,
    "terminated": np.bool_,
}


def row_bytes(example: Arrays) -> int:
    return sum(it.nbytes for it in example.values()) + sum(np.dtype(it).itemsize for it in _BOOKKEEPING.values())


class ReplayBuffer(Table):
    """`example` has one row of each column to keep, and `filled_later` names those that an open row still lacks.

    A row is older than its successor, so `next` never points at a row that was replaced.
    """

    def __init__(self, example: Arrays, filled_later: list[str], capacity: int) -> None:
        columns = {name: np.zeros((capacity, *row.shape[1:]), row.dtype) for name, row in example.items()}
        super().__init__(columns | {name: np.zeros(capacity, dtype) for name, dtype in _BOOKKEEPING.items()})
        self._copied = [*example, "stream", "reward", "terminated"]
        self._filled_later = filled_later
        self.capacity = capacity
        self.written = 0
        """Rows ever stored."""
        # For each stream that may go on: the count at which its open row was written, and that row's step.
        self._open: dict[int, tuple[int, int]] = {}

    def __len__(self) -> int:
        return min(self.written, self.capacity)

    @property
    def trainable(self) -> Array:
        return self["next"][: len(self)] >= 0

    def append(self, chunk: Table) -> Array:
        """Stores a chunk, joining each row that repeats an open one to it. Returns where the chunk's rows went."""
        if len(chunk) > self.capacity:
            chunk = chunk.select(np.arange(len(chunk) - self.capacity, len(chunk)))
        trainable = chunk.trainable
        successors = chunk["next"][trainable]
        serial = self._join(chunk, successors)
        joined = serial >= 0
        fresh = np.flatnonzero(~joined)
        serial[fresh] = self.written + np.arange(len(fresh))
        self.written += len(fresh)
        place = serial % self.capacity

        replaced = place[fresh]
        orphans = self["next"][replaced[serial[fresh] >= self.capacity]]
        self["previous"][orphans[orphans >= 0]] = -1
        self["next"][replaced] = self["previous"][replaced] = -1
        for name in self._copied:
            self[name][replaced] = chunk[name].take(fresh, axis=0)
        for name in self._filled_later:
            self[name][place[joined]] = chunk[name][joined]
        self["next"][place[trainable]] = place[successors]
        self["previous"][place[successors]] = place[trainable]

        for row in np.flatnonzero(~trainable & ~chunk["last"]).tolist():
            self._open[int(chunk["stream"][row])] = int(serial[row]), int(chunk["step"][row])
        return place

    def _join(self, chunk: Table, successors: Array) -> Array:
        """For each row, the count at which it was written before, or -1."""
        # An open row that this chunk may replace is given up. So, in time, is that of a life whose env was lost.
        oldest = self.written + len(chunk) - self.capacity
        self._open = {stream: found for stream, found in self._open.items() if found[0] >= oldest}
        serial, first = np.full(len(chunk), -1), np.ones(len(chunk), np.bool_)
        first[successors] = False
        for row in np.flatnonzero(first).tolist():
            written, step = self._open.pop(int(chunk["stream"][row]), (-1, -1))
            if step == chunk["step"][row]:
                serial[row] = written
        return serial

    def state_dict(self) -> dict[str, Any]:
        return {
            "columns": {name: column[: len(self)] for name, column in self.columns.items()},
            "capacity": self.capacity,
            "written": self.written,
            "open": [[stream, *found] for stream, found in self._open.items()],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.written = state["written"]
        for name, column in self.columns.items():
            column[: len(self)] = state["columns"][name]
        self._open = {stream: (written, step) for stream, written, step in state["open"]}
