"""The replay buffer: a table of fixed capacity, whose newest rows replace its oldest."""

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
    """A circular table of linked rows.

    `example` has one row of each column to keep. The last row of an unfinished trajectory is open: it is stored without
    the columns in `filled_later`, such as its action, and the next rollout repeats it with them.

    A row is always older than its successor, so `next` never points at a row that was overwritten.
    """

    def __init__(self, example: Arrays, filled_later: list[str], capacity: int) -> None:
        columns = {name: np.zeros((capacity, *row.shape[1:]), row.dtype) for name, row in example.items()}
        super().__init__(columns | {name: np.zeros(capacity, dtype) for name, dtype in _BOOKKEEPING.items()})
        self._copied = [*example, "stream", "reward", "terminated"]
        self._filled_later = filled_later
        self.capacity = capacity
        self.written = 0
        """The number of rows stored so far, including those that were overwritten."""
        # The open row of each unfinished trajectory: the value of `written` when it was stored, and its step.
        self._open: dict[int, tuple[int, int]] = {}

    def __len__(self) -> int:
        return min(self.written, self.capacity)

    @property
    def trainable(self) -> Array:
        return self["next"][: len(self)] >= 0

    def append(self, rollout: Table) -> Array:
        """Stores a rollout, and returns the index in the buffer of each of its rows.

        A row that repeats an open row completes that row and takes no new space.
        """
        if len(rollout) > self.capacity:
            rollout = rollout.select(np.arange(len(rollout) - self.capacity, len(rollout)))
        trainable = rollout.trainable
        successors = rollout["next"][trainable]
        serial = self._join(rollout, successors)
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
            self[name][replaced] = rollout[name].take(fresh, axis=0)
        for name in self._filled_later:
            self[name][place[joined]] = rollout[name][joined]
        self["next"][place[trainable]] = place[successors]
        self["previous"][place[successors]] = place[trainable]

        for row in np.flatnonzero(~trainable & ~rollout["last"]).tolist():
            self._open[int(rollout["stream"][row])] = int(serial[row]), int(rollout["step"][row])
        return place

    def _join(self, rollout: Table, successors: Array) -> Array:
        """Returns, for each row that repeats an open row, the value of `written` when that was stored, and else -1."""
        # Forget the open rows that this rollout may overwrite. In time, this also drops those of envs that were lost.
        oldest = self.written + len(rollout) - self.capacity
        self._open = {stream: found for stream, found in self._open.items() if found[0] >= oldest}
        serial, first = np.full(len(rollout), -1), np.ones(len(rollout), np.bool_)
        first[successors] = False
        for row in np.flatnonzero(first).tolist():
            written, step = self._open.pop(int(rollout["stream"][row]), (-1, -1))
            if step == rollout["step"][row]:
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
