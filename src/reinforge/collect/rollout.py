"""Joins the rows of a rollout into a table, and links each row to its successor."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from reinforge.capture.loops import compiled
from reinforge.data.table import Table, count_along, link
from reinforge.spaces.leaves import Array, Arrays

IDENTITY = ("stream", "world", "agent", "game")


@compiled
def _continue(
    firsts: Array, stream: Array, step: Array, earned: Array, known: Array, known_step: Array, known_earned: Array
) -> None:
    """Gives the first rows of the `known` trajectories, whose ids are sorted, their step and their return so far."""
    for index in range(len(firsts)):
        row = firsts[index]
        low = 0
        high = len(known)
        while low < high:
            middle = (low + high) // 2
            if known[middle] < stream[row]:
                low = middle + 1
            else:
                high = middle
        if low < len(known) and known[low] == stream[row]:
            step[row] = known_step[low]
            earned[row] = known_earned[low]


class RolloutBuilder:
    """Collects blocks of rows in lists, and does all the work on them once, in `flush`.

    A trajectory that goes on has its last row in both this table and the next, so each table can be used alone.
    """

    def __init__(self, names: list[str], gamma: float) -> None:
        self._names = ["identity", "reward", *names]
        self._gamma = gamma
        self.acted: list[Arrays] = []
        self.finished: list[Arrays] = []
        # A trajectory may outlast a rollout. `_waiting` has its last row if that was acted on and has no successor yet.
        # `_counters` has its step and its return so far.
        self._waiting: Arrays = {}
        self._counters = {"stream": np.zeros(0, np.int64), "step": np.zeros(0, np.int64), "return": np.zeros(0)}

    def flush(self, ready: list[Arrays], unfinished: Array, version: int, blanks: Arrays) -> Table | None:
        """Returns the rollout as a table.

        `ready` has the rows that still wait for an action. Their action columns, like those of final rows, are filled
        from `blanks`.
        """
        acted = self.acted
        finished = self.finished
        self.acted = []
        self.finished = []
        unacted = finished + ready
        if not acted and not unacted:
            return None
        carried = [self._waiting] if self._waiting else []
        with_actions = carried + acted
        blocks = with_actions + unacted
        columns = {name: np.concatenate([block[name] for block in blocks]) for name in self._names}
        columns["reward"] = columns["reward"].astype(np.float32)
        count = len(columns["reward"])
        idle = sum(len(block["reward"]) for block in unacted)
        for name, blank in blanks.items():
            columns[name] = np.concatenate([*(block[name] for block in with_actions), blank.repeat(idle, 0)])
        columns["version"] = np.full(count, version)
        for block in carried:
            columns["version"][: len(block["version"])] = block["version"]
        stored = list(columns)

        table = Table(columns | dict(zip(IDENTITY, np.ascontiguousarray(columns["identity"].T), strict=True)))
        del table.columns["identity"]
        table["last"] = np.zeros(count, np.bool_)
        table["terminated"] = np.zeros(count, np.bool_)
        if finished:
            terminated = np.concatenate([block["terminated"] for block in finished])
            final = slice(count - idle, count - idle + len(terminated))
            table["last"][final] = True
            table["terminated"][final] = terminated
        table["next"] = link(table["stream"])
        self._count(table)

        still_open = table.open_rows()
        waiting = still_open[still_open < count - idle]
        # A trajectory whose env was lost never gets a successor.
        if len(waiting):
            waiting = waiting[np.isin(table["stream"][waiting], unfinished)]
        if len(waiting):
            self._waiting = {name: columns[name][waiting] for name in stored}
        else:
            self._waiting = {}
        self._counters = table.gather(self._counters, still_open[table["stream"][still_open].argsort()])
        return table

    def _count(self, table: Table) -> None:
        """Adds `step`, the row's place in its trajectory, and `return`, the discounted sum of rewards up to it."""
        table["step"] = np.zeros(len(table), np.int64)
        table["return"] = np.zeros(len(table))
        known = self._counters
        continued = known["stream"], known["step"], known["return"]
        _continue(table.first_rows(), table["stream"], table["step"], table["return"], *continued)
        count_along(table["next"], table["reward"], self._gamma, table["step"], table["return"])

    def state_dict(self) -> dict[str, Any]:
        return {"waiting": self._waiting, "counters": self._counters}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._waiting = dict(state["waiting"])
        self._counters = dict(state["counters"])
        self.acted = []
        self.finished = []
