"""Sequences from replay that are never padded: where one trajectory ends, another starts."""

from dataclasses import dataclass, field

import numpy as np

from reinforge.data.replay import Sequences
from reinforge.data.replay.sequences import follow
from reinforge.data.table import Table
from reinforge.spaces.leaves import Array, Arrays


@dataclass(frozen=True, kw_only=True)
class Streams(Sequences):
    """Gathers [length, batch] rows, each with its inputs, its stored `memory`, and the `reward` that led to it.

    `restarts` marks the rows that do not follow from the one before, and `row` has their places in the buffer.
    """

    random: np.random.Generator
    fresh: list[int] = field(default_factory=list)
    """The rows at which the next sequences start, in place of sampled ones."""
    firsts: list[Array] = field(default_factory=list)
    """It holds the first row of each trajectory in the buffer, as one array."""

    def take_in(self, buffer: Table, rollout: Table, places: Array) -> None:
        """Notes a rollout that was just stored at `places`. The sequences that it completes come first."""
        self.firsts[:] = [np.flatnonzero(buffer["previous"][: len(buffer)] < 0)]
        step, last = (rollout[name][-len(places) :] for name in ("step", "last"))
        # An open row comes again in the next rollout.
        ends = np.flatnonzero(last | (((step + 1) % self.length == 0) & (buffer["next"][places] >= 0)))
        earlier = follow(buffer["previous"], places[ends], self.length - 1)
        self.fresh[:] = earlier[step[ends] % self.length, np.arange(len(ends))].tolist()

    def __call__(self, table: Table, start: Array) -> Arrays:
        rows = np.empty((self.length, len(start)), np.int64)
        rows[0] = start
        for sequence in range(min(len(start), len(self.fresh))):
            rows[0, sequence] = self.fresh.pop()
        # Every trajectory is as likely to come next, so every row is as likely to be learned from.
        others = self.random.choice(self.firsts[0], rows.shape)
        restarts = np.ones(rows.shape, np.bool_)
        for step in range(1, self.length):
            following = table["next"][rows[step - 1]]
            restarts[step] = following < 0
            rows[step] = np.where(restarts[step], others[step], following)
        return self.columns_at(table, rows) | {"row": rows, "restarts": restarts}

    def columns_at(self, table: Table, rows: Array) -> Arrays:
        masks = ["mask"] if "mask" in self.outputs else []
        columns = table.gather([*self.inputs, *masks, "memory", "terminated"], rows)
        # Each row's own reward is passed, since the row before it may have been overwritten.
        reward = self.rewards(table, rows.ravel(), table["reward"][rows.ravel()])
        return columns | {"reward": reward.reshape(rows.shape).astype(np.float32)}

    def refresh(self, table: Table, rows: Array, states: Array) -> None:
        """Stores the state after each of these rows as the memory of its successor."""
        following = table["next"][rows]
        table["memory"][following[following >= 0]] = states[following >= 0]
