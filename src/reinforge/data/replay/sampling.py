"""Samplers, which choose the rows to learn from next."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from reinforge.capture.loops import compiled
from reinforge.data.table import Table
from reinforge.spaces.leaves import Array

_SMALLEST_PRIORITY = 1e-6


class UniformSampler:
    """Draws every trainable row with the same probability."""

    def __init__(self, table: Table, random: np.random.Generator) -> None:
        self._table = table
        self._random = random

    def draw(self, batches: int, size: int) -> tuple[Array, Array | None]:
        """Returns rows of shape [batches, size], and their importance weights if any.

        The table needs a trainable row.
        """
        rows = self._random.integers(len(self._table), size=(batches, size))
        successor = self._table["next"]
        places = rows.ravel()
        again = (successor[places] < 0).nonzero()[0]
        while len(again):
            places[again] = drawn = self._random.integers(len(self._table), size=len(again))
            again = again[successor[drawn] < 0]
        return rows, None

    def admit(self, rows: Array) -> None:
        """Tells the sampler that these rows of the table were written or linked."""

    def learned(self, rows: Array, errors: Array, valid: Array) -> None:
        """Tells the sampler the errors, of shape [length, batch], of the sequences that started at these rows."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        pass


class SubsetSampler(UniformSampler):
    """Draws from a fixed set of trainable rows."""

    def __init__(self, table: Table, random: np.random.Generator, rows: Array) -> None:
        super().__init__(table, random)
        self._rows = rows

    def draw(self, batches: int, size: int) -> tuple[Array, None]:
        return self._rows[self._random.integers(len(self._rows), size=(batches, size))], None


@compiled
def _assign(tree: Array, rows: Array, priorities: Array) -> None:
    """Sets the priorities of these rows in the sum tree, and updates the sums above them."""
    for index in range(len(rows)):
        node = len(tree) // 2 + rows[index]
        tree[node] = priorities[index]
        while node > 1:
            node //= 2
            tree[node] = tree[2 * node] + tree[2 * node + 1]


@compiled
def _descend(tree: Array, masses: Array, rows: Array) -> None:
    """Finds, for each mass, the row at which the sum tree's cumulative priority reaches it."""
    for index in range(len(masses)):
        node = 1
        mass = masses[index]
        while node < len(tree) // 2:
            node *= 2
            # Rounding must never lead into an empty branch.
            if mass >= tree[node] and tree[node + 1] > 0:
                mass -= tree[node]
                node += 1
        rows[index] = node - len(tree) // 2


class PrioritizedSampler(UniformSampler):
    """Draws rows in proportion to their last error raised to the power `exponent` (Schaul et al. 2016)."""

    def __init__(self, table: Table, random: np.random.Generator, capacity: int, exponent: float) -> None:
        super().__init__(table, random)
        self.correction = 1.0
        """The exponent of the importance weights."""
        self._exponent = exponent
        self._highest = 1.0
        # A sum tree: each node holds the sum of its two children, and the second half holds the rows' priorities.
        self._tree = np.zeros(2 << (capacity - 1).bit_length())
        self._priorities = self._tree[len(self._tree) // 2 :]

    def draw(self, batches: int, size: int) -> tuple[Array, Array]:
        masses = (np.arange(size) + self._random.random((batches, size))) * (self._tree[1] / size)
        rows = np.empty((batches, size), np.int64)
        _descend(self._tree, masses.ravel(), rows.ravel())
        priorities = self._priorities[rows]
        return rows, ((priorities.min(1, keepdims=True) / priorities) ** self.correction).astype(np.float32)

    def admit(self, rows: Array) -> None:
        _assign(self._tree, rows, np.where(self._table["next"][rows] >= 0, self._highest, 0.0))

    def learned(self, rows: Array, errors: Array, valid: Array) -> None:
        # A sequence's priority depends mostly on its worst step (Kapturowski et al. 2019, section 2.3).
        errors = np.where(valid, np.nan_to_num(errors.astype(np.float64), posinf=0), 0)
        error = 0.9 * errors.max(0) + 0.1 * errors.sum(0) / valid.sum(0)
        priorities = (error + _SMALLEST_PRIORITY) ** self._exponent
        self._highest = max(self._highest, float(priorities.max()))
        _assign(self._tree, rows, priorities)

    def state_dict(self) -> dict[str, Any]:
        return {"highest": self._highest, "priorities": self._priorities[: len(self._table)]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._highest = state["highest"]
        _assign(self._tree, np.arange(len(state["priorities"])), state["priorities"])
