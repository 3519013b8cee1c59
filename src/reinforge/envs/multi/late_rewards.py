"""Credits a reward that an agent gets after it has terminated to its last action."""

from typing import Any, NamedTuple

from reinforge.envs.adapter import Rows
from reinforge.spaces.leaves import Arrays

TRIAL_STEPS = 1000
"""How long a final row waits in an env that has not shown yet whether it gives such rewards."""
ALWAYS = 2**62


class FinalRow(NamedTuple):
    """The last row of an agent that has terminated."""

    group: int
    rows: Rows
    tick: int


class LateRewards:
    """Holds back the final rows of one episode's terminated agents, so that later rewards can be added to them.

    A row that waits is learned from later than its neighbours. So an env's rows stop waiting once some have waited in
    vain, and wait for their episode's end from the first late reward on.
    """

    def __init__(self, patience: int) -> None:
        self.first_patience = patience
        self.patience = patience
        """The number of steps that a final row waits."""
        self._waiting: dict[Any, FinalRow] = {}
        self._terminated: set[Any] = set()

    def __len__(self) -> int:
        return len(self._waiting)

    @property
    def columns(self) -> list[Arrays]:
        """The columns of each row that waits."""
        return [row.rows.columns for row in self._waiting.values()]

    def note_termination(self, agent: Any) -> None:
        self._terminated.add(agent)

    def hold(self, agent: Any, row: FinalRow) -> None:
        """Keeps an agent's final row until `release` returns it."""
        self._waiting[agent] = row

    def credit(self, agent: Any, reward: float) -> None:
        """Takes a reward for an agent that is not in the game."""
        if reward and agent in self._terminated:
            self.patience = ALWAYS
            if agent in self._waiting:
                self._waiting[agent].rows.columns["reward"] += reward

    def release(self, tick: int, is_over: bool, returning: list[Any]) -> list[FinalRow]:
        """Returns the rows that wait no longer. The agents in `returning` start a new trajectory in this step."""
        expired = any(tick - row.tick >= self.patience for row in self._waiting.values())
        if not (is_over or expired):
            return [self._waiting.pop(agent) for agent in returning if agent in self._waiting]
        if self.patience == TRIAL_STEPS:
            self.patience = 0
        released = list(self._waiting.values())
        self._waiting.clear()
        return released
