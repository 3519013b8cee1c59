"""Turns sampled rows into sequences of fixed shape, with their n-step returns."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numba import njit

from reinforge.data.replay.hindsight import DESIRED, Hindsight
from reinforge.data.table import Table
from reinforge.spaces.leaves import Array, Arrays
from reinforge.spaces.step_infos import SPENT

BURN_IN = "burn_in/"
COSTS = "costs"
"""The column [length, batch, constraints] with the discounted sums of costs, which go with those of rewards."""


@njit(cache=True)
def follow(link: Array, start: Array, count: int) -> Array:
    """Returns the rows, [count + 1, batch], reached by following `link`. Where a chain ends, its last row repeats."""
    rows = np.empty((count + 1, len(start)), np.int64)
    rows[0] = start
    for step in range(count):
        for sequence in range(len(start)):
            row = rows[step, sequence]
            rows[step + 1, sequence] = link[row] if link[row] >= 0 else row
    return rows


def n_step_returns(reward: Array, moved: Array, gamma: float, n_step: int) -> tuple[Array, Array]:
    """Returns the discounted sum of up to n rewards from each time step, and how many rewards went into it.

    The inputs have the shape [length + n - 1, batch].
    """
    length = len(reward) - n_step + 1
    total = reward[:length].astype(np.float32)
    taken = moved[:length].astype(np.int64)
    for ahead in range(1, n_step):
        total += gamma**ahead * reward[ahead : ahead + length]
        taken += moved[ahead : ahead + length]
    return total, taken


@dataclass(frozen=True)
class Sequences:
    """Gathers the arrays that a `Batch` reads, for sequences that start at sampled rows. Each is [time, batch, ...]."""

    inputs: list[str]
    """The columns that networks read."""
    outputs: list[str]
    """The columns that are needed only at the time steps that are trained on, such as actions."""
    rewards: Callable[[Table, Array, Array | None], Array]
    """A function that returns the reward to learn from after each of the given rows, from these rewards if any."""
    gamma: float
    n_step: int = 1
    length: int = 1
    recurrent: bool = False
    burn_in: int = 0
    hindsight: Hindsight | None = None

    def __call__(self, table: Table, start: Array) -> Arrays:
        columns: Arrays = {}
        if self.recurrent:
            start, columns = self._burn_in(table, start)
        rows = follow(table["next"], start, self.length + self.n_step - 1)
        relabelled = None
        if self.hindsight:
            relabelled = self.hindsight(table, rows)
            rows = relabelled.rows
            terminated = relabelled.terminated
        else:
            terminated = table["terminated"][rows]
        moved = rows[1:] != rows[:-1]
        reward = np.zeros(moved.shape, np.float32)
        new_rewards = relabelled.reward[moved] if relabelled else None
        reward[moved] = self.rewards(table, rows[:-1][moved], new_rewards)
        columns["reward"], taken = n_step_returns(reward, moved, self.gamma, self.n_step)
        position = np.arange(self.length)[:, None] + taken
        place = position, np.arange(len(start))
        now = rows[: self.length]
        bootstrap = rows[place]
        columns["discount"] = np.where(terminated[place], 0, self.gamma**taken).astype(np.float32)
        columns["valid"] = moved[: self.length]
        if self.recurrent:
            columns["position"] = position
            columns |= table.gather(self.inputs, rows)
        else:
            # Without memory, the rows between a time step and its bootstrap row need not pass through a network.
            columns |= table.gather(self.inputs, np.concatenate([now, bootstrap]))
        if relabelled:
            for name in columns.keys() & {DESIRED, BURN_IN + DESIRED}:
                columns[name][:] = relabelled.goal
        columns |= table.gather(self.outputs, now)
        if SPENT in self.outputs:
            del columns[SPENT]
            columns[COSTS] = n_step_returns(np.diff(table[SPENT][rows], axis=0), moved, self.gamma, self.n_step)[0]
        if "mask" in self.outputs:
            columns["bootstrap_mask"] = table["mask"].take(bootstrap, axis=0)
        return columns

    def _burn_in(self, table: Table, sampled: Array) -> tuple[Array, Arrays]:
        """Returns where each sequence starts, and its burn-in columns with the memory state stored before them."""
        start = sampled
        first = sampled
        columns = {}
        if self.burn_in:
            # A trajectory's first rows fall in few sequences, so a sequence that would start near them starts at the
            # very first row.
            near = follow(table["previous"], sampled, min(self.burn_in, self.length - 1))[-1]
            start = np.where(table["previous"][near] < 0, near, sampled)
            back = follow(table["previous"], start, self.burn_in)[::-1]
            first = back[0]
            columns = {BURN_IN + name: rows for name, rows in table.gather(self.inputs, back[:-1]).items()}
            columns["burned"] = back[:-1] != back[1:]
        if "memory" in table.columns:
            columns["memory"] = table["memory"].take(first[None], axis=0)
        return start, columns
