"""Turns sampled rows into sequences of fixed shape, with their n-step returns."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from reinforge.capture.loops import compiled
from reinforge.data.replay.hindsight import DESIRED, Hindsight
from reinforge.data.table import Table
from reinforge.spaces.leaves import Array, Arrays
from reinforge.spaces.step_infos import SPENT

BURN_IN = "burn_in/"
COSTS = "costs"
"""The column [length, batch, constraints] with the discounted sums of costs, which go with those of rewards."""


@compiled
def _follow(link: Array, rows: Array) -> None:
    for step in range(1, len(rows)):
        for sequence in range(rows.shape[1]):
            row = rows[step - 1, sequence]
            if link[row] >= 0:
                row = link[row]
            rows[step, sequence] = row


def follow(link: Array, start: Array, count: int) -> Array:
    """Returns the rows, [count + 1, batch], reached by following `link`. Where a chain ends, its last row repeats."""
    rows = np.empty((count + 1, len(start)), np.int64)
    rows[0] = start
    _follow(link, rows)
    return rows


def n_step_returns(reward: Array, gamma: float, n_step: int) -> Array:
    """Returns the discounted sum of n rewards from each time step, given [length + n - 1, batch] of them."""
    length = len(reward) - n_step + 1
    total = reward[:length].astype(np.float32)
    for ahead in range(1, n_step):
        total += gamma**ahead * reward[ahead : ahead + length]
    return total


@compiled
def _find_bootstraps(rows: Array, terminated: Array, gamma: float, time: Array, row: Array, discount: Array) -> None:
    """Finds for each step [length, batch] the `time` and the `row` that it bootstraps from, and that row's `discount`.

    It lies n steps on, or where the sequence's rows [length + n, batch] stop moving.
    """
    n_step = len(rows) - len(time)
    for step in range(len(time)):
        for sequence in range(rows.shape[1]):
            reached = step
            factor = 1.0
            while reached < step + n_step and rows[reached + 1, sequence] != rows[reached, sequence]:
                reached += 1
                factor *= gamma
            if terminated[reached, sequence]:
                factor = 0.0
            time[step, sequence] = reached
            row[step, sequence] = rows[reached, sequence]
            discount[step, sequence] = factor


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
        columns["reward"] = n_step_returns(reward, self.gamma, self.n_step)
        now = rows[: self.length]
        position = np.empty_like(now)
        bootstrap = np.empty_like(now)
        columns["discount"] = np.empty(now.shape, np.float32)
        _find_bootstraps(rows, terminated, self.gamma, position, bootstrap, columns["discount"])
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
            columns[COSTS] = n_step_returns(np.diff(table[SPENT][rows], axis=0), self.gamma, self.n_step)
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
