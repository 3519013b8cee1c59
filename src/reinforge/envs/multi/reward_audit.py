"""Checks that a turn-based env's two accounts of its rewards agree."""

import math
from collections import defaultdict
from typing import Any

from reinforge.spaces import SpaceViolation
from reinforge.spaces.values import as_number

_AUDITED_MOVES = 1000


class RewardAudit:
    """Checks over an env's first moves that `last()` gives an agent the sum of its `rewards` since it last moved."""

    def __init__(self) -> None:
        self._owed: defaultdict[Any, float] = defaultdict(float)
        self._moves = 0
        self._keeps_rewards = False

    def stop(self) -> None:
        self._moves = _AUDITED_MOVES + 1

    def start_episode(self) -> None:
        self._owed.clear()

    def note_move(self, env: Any, mover: Any) -> None:
        """Adds the `rewards` of a move to what each agent is owed. The mover's sum starts anew."""
        self._moves += 1
        if self._moves > _AUDITED_MOVES:
            return
        self._owed[mover] = 0
        for agent, reward in getattr(env, "rewards", {}).items():
            self._owed[agent] += as_number(reward) or 0
        # An env that leaves `rewards` at 0 has only one account.
        self._keeps_rewards |= any(self._owed.values())

    def check(self, agent: Any, reward: Any) -> None:
        """Raises if the reward from `last()` is not what the agent is owed."""
        if self._moves > _AUDITED_MOVES or not self._keeps_rewards:
            return
        given = as_number(reward)
        owed = self._owed[agent]
        if given is not None and math.isfinite(given) and not math.isclose(given, owed, rel_tol=1e-4, abs_tol=1e-6):
            raise SpaceViolation(
                f"last() gave {agent} the reward {given:g}, but `rewards` had given it {owed:g} since its last move. "
                "In step, set the mover's _cumulative_rewards to 0, clear the old rewards, and call "
                "_accumulate_rewards() once"
            )
