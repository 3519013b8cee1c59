"""The table of linked rows, which is the one format of rollouts, replay buffers and datasets.

A row is one observation delivered to one agent. Its column `next` holds the index of the following row of the same
trajectory, or -1. A row is trainable exactly when it has such a successor, and its reward and termination are read from
there.
"""

from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from reinforge.capture.loops import compiled
from reinforge.core.errors import SettingsError
from reinforge.spaces.leaves import Array, Arrays

ROW_COLUMNS = (
    *("identity", "stream", "step", "world", "agent", "game", "tick", "next", "previous", "version", "valid"),
    *("reward", "return", "last", "terminated", "mask", "memory", "critic_memory", "log_prob"),
)
"""The names that rollouts, replay and datasets use for their own columns."""

# A prime that spreads consecutive ids over a hash table.
_SCATTER = 1_000_003


def name_is_taken(name: str) -> SettingsError:
    """Returns the error for a connector's output that has the name of one of training's columns."""
    return SettingsError(f"connectors: an output is named '{name}', as is a column that training writes. Rename it.")


class Table:
    """Named columns of equal length. In a rollout, a row's successor always comes after it."""

    inputs: Collection[str] = ()
    """The columns that a policy reads. They must stay as they were when it acted."""

    def __init__(self, columns: Arrays) -> None:
        self.columns = columns

    def __len__(self) -> int:
        return len(self.columns["next"])

    def __getitem__(self, name: str) -> Array:
        return self.columns[name]

    def __setitem__(self, name: str, column: Array) -> None:
        if name in self.inputs:
            raise name_is_taken(name)
        self.columns[name] = column

    @property
    def trainable(self) -> Array:
        """Whether each row has a successor."""
        return self.columns["next"] >= 0

    def first_rows(self) -> Array:
        """Returns the rows that have no predecessor."""
        # The spare entry takes the links that are -1.
        is_first = np.ones(len(self) + 1, np.bool_)
        is_first[self.columns["next"]] = False
        return is_first[:-1].nonzero()[0]

    def open_rows(self) -> Array:
        """Returns the last row of each trajectory that has not ended."""
        rows = (self.columns["next"] < 0).nonzero()[0]
        going_on: Array = rows[~self.columns["last"][rows]]
        return going_on

    def gather(self, names: Iterable[str], index: Array) -> Arrays:
        """Returns copies of these columns at the rows in `index`, each as [*index.shape, ...]."""
        return {name: self.columns[name].take(index, axis=0) for name in names}

    def select(self, rows: Array) -> "Table":
        """Returns a table of these rows, which keeps the links among them."""
        place = np.full(len(self) + 1, -1)
        place[rows] = np.arange(len(rows))
        return Table(self.gather(self.columns, rows) | {"next": place[self["next"][rows]]})

    def partition(self, wanted: Array, length: int) -> tuple[Array, Array]:
        """Splits the wanted rows into sequences, and returns their rows and a `valid` mask, as [count, length].

        A sequence ends with its trajectory, or where the weights changed, since the memory recomputed from its start
        would then differ from the one that acted. It is padded by repeating its last row.
        """
        index = np.empty((len(wanted), length), np.int64)
        valid = np.empty((len(wanted), length), np.bool_)
        count = _partition(self["next"], self["version"], wanted.copy(), index, valid)
        return index[:count], valid[:count]


class OfflineData(NamedTuple):
    """A dataset in a policy's own units, with its trainable rows split by episode into training and validation."""

    table: Table
    training: Array
    validation: Array


@compiled
def _partition(successor: Array, version: Array, free: Array, index: Array, valid: Array) -> int:
    count = 0
    for start in range(len(free)):
        if not free[start]:
            continue
        row = start
        for step in range(index.shape[1]):
            index[count, step] = row
            valid[count, step] = free[row]
            free[row] = False
            following = successor[row]
            if following >= 0 and free[following] and version[following] == version[start]:
                row = following
        count += 1
    return count


@compiled
def _link(stream: Array, successor: Array, latest: Array) -> None:
    """`latest` is a hash table, filled with -1, that holds the latest row of each trajectory."""
    for row in range(len(stream)):
        successor[row] = -1
        place = stream[row] % len(latest) * _SCATTER % len(latest)
        while latest[place] >= 0 and stream[latest[place]] != stream[row]:
            place = (place + 1) % len(latest)
        if latest[place] >= 0:
            successor[latest[place]] = row
        latest[place] = row


def link(stream: Array) -> Array:
    """Returns the `next` column for rows that stand in order within each trajectory. `stream` has integers."""
    successor = np.empty(len(stream), np.int64)
    _link(stream, successor, np.full(2 * len(stream) + 1, -1))
    return successor


@lru_cache(16)
def split_evenly_padded(count: int, size: int) -> tuple[Array, Array]:
    """Spreads `count` items evenly over the fewest batches of `size`. Returns their indices and a `valid` mask.

    Both are cached, and must not be changed.
    """
    batches = -(-count // size)
    place = np.arange(batches * size).reshape(size, batches).T.copy()
    return place % max(count, 1), place < count


def concatenate_tables(tables: Sequence[Table]) -> Table:
    """Joins rollouts that have no trajectory in common."""
    joined = Table({name: np.concatenate([table[name] for table in tables]) for name in tables[0].columns})
    starts = np.cumsum([0, *map(len, tables)])
    joined["next"] += np.repeat(starts[:-1], np.diff(starts)) * joined.trainable
    return joined


@compiled
def count_along(successor: Array, reward: Array, gamma: float, step: Array, earned: Array) -> None:
    """Fills in each row's place in its trajectory and its discounted return so far, from those of the first rows."""
    for row in range(len(successor)):
        following = successor[row]
        if following >= 0:
            step[following] = step[row] + 1
            earned[following] = gamma * earned[row] + reward[following]
