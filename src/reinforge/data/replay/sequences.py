"""From sampled rows to fixed-shape windows with their n-step returns."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numba import njit

from reinforge.core.spaces import Array, Arrays
from reinforge.data.table import Table

BURN_IN = "burn_in/"


@njit(cache=True)
def follow(link: Array, start: Array, count: int) -> Array:
    """The rows [count + 1, batch] along `link`. Where it ends, the last row repeats."""
    rows = np.empty((count + 1, len(start)), np.int64)
    rows[0] = start
    for step in range(count):
        for window in range(len(start)):
            row = rows[step, window]
            rows[step + 1, window] = link[row] if link[row] >= 0 else row
    return rows


def n_step_returns(reward: Array, moved: Array, gamma: float, n_step: int) -> tuple[Array, Array]:
    """The discounted sum of up to n rewards from each cell, and their number. Inputs: [length + n - 1, batch]."""
    length = len(reward) - n_step + 1
    total, taken = reward[:length].astype(np.float32), moved[:length].astype(np.int64)
    for ahead in range(1, n_step):
        total += gamma**ahead * reward[ahead : ahead + length]
        taken += moved[ahead : ahead + length]
    return total, taken


@dataclass(frozen=True)
class Sequences:
    """Gathers what a `Batch` reads. Every array has the windows on its second axis."""

    inputs: list[str]
    """The columns that networks read."""
    outputs: list[str]
    """The columns that only the trained cells need, such as actions."""
    rewards: Callable[[Table, Array], Array]
    """The reward for learning that follows each of these rows."""
    gamma: float
    n_step: int = 1
    length: int = 1
    recurrent: bool = False
    burn_in: int = 0

    def __call__(self, table: Table, start: Array) -> Arrays:
        start, columns = self._lead_in(table, start) if self.recurrent else (start, {})
        rows = follow(table["next"], start, self.length + self.n_step - 1)
        moved = rows[1:] != rows[:-1]
        reward = np.zeros(moved.shape, np.float32)
        reward[moved] = self.rewards(table, rows[:-1][moved])
        columns["reward"], taken = n_step_returns(reward, moved, self.gamma, self.n_step)
        position = np.arange(self.length)[:, None] + taken
        now, bootstrap = rows[: self.length], rows[position, np.arange(len(start))]
        columns["discount"] = np.where(table["terminated"][bootstrap], 0, self.gamma**taken).astype(np.float32)
        columns["valid"] = moved[: self.length]
        if self.recurrent:
            columns["position"] = position
        # Without memory, the rows between a cell and its bootstrap need not pass through a network.
        columns |= table.gather(self.inputs, rows if self.recurrent else np.concatenate([now, bootstrap]))
        columns |= table.gather(self.outputs, now)
        if "mask" in self.outputs:
            columns["later_mask"] = table["mask"].take(bootstrap, axis=0)
        return columns

    def _lead_in(self, table: Table, sampled: Array) -> tuple[Array, Arrays]:
        """Where each window starts, with the rows before it that warm up the memory, and the state before those."""
        start, first, columns = sampled, sampled, {}
        if self.burn_in:
            # A life's first rows lie in few windows, so one that would start near them starts at them.
            near = follow(table["previous"], sampled, min(self.burn_in, self.length - 1))[-1]
            start = np.where(table["previous"][near] < 0, near, sampled)
            back = follow(table["previous"], start, self.burn_in)[::-1]
            first = back[0]
            columns = {BURN_IN + name: rows for name, rows in table.gather(self.inputs, back[:-1]).items()}
            columns["burned"] = back[:-1] != back[1:]
        if "memory" in table.columns:
            columns["memory"] = table["memory"].take(first[None], axis=0)
        return start, columns
