"""Keeps the numbers that a turn-based env clears from an agent's info before that agent's next turn."""

from collections.abc import Collection
from typing import Any

from reinforge.envs.infos import Numbers, add_info
from reinforge.envs.multi.apis import ByAgent


class UnreadInfos:
    """Follows the infos of one episode from move to move.

    A number that changes to another than 0 is not cleared, since the new one may be a sum that includes it.
    """

    def __init__(self) -> None:
        self._numbers: dict[Any, Numbers] = {}
        self._unread: dict[Any, Numbers] = {}
        self._last_read: Collection[Any] = ()

    def cleared(self, infos: ByAgent, read: Collection[Any]) -> dict[Any, Numbers]:
        """Returns the unread numbers that are gone from these infos. The agents in `read` now get theirs."""
        cleared = {}
        for agent, info in infos.items():
            now: Numbers = {}
            add_info(now, info)
            # What the reset has left in an info is no step's.
            before = self._numbers.get(agent, {}) if self._last_read else now
            unread = self._unread.pop(agent, {})
            gone = {name: value for name, value in unread.items() if not now.get(name)}
            if gone:
                cleared[agent] = gone
            if agent not in read:
                self._unread[agent] = {
                    name: now[name] for name in now if name in unread or now[name] != before.get(name)
                }
            elif agent in self._last_read:
                # These came with the agent's own move, so equal ones after its next move are new.
                now = {}
            self._numbers[agent] = now
        self._last_read = read
        return cleared
