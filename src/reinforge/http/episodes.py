"""The table of the episodes that a server has open."""

import secrets
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

from fastapi import HTTPException

from reinforge.http.messages import Limits

State = TypeVar("State")


class OpenEpisodes(Generic[State]):
    """The state of each episode by its id. One that has been idle for too long is closed, unless it `is_busy`."""

    def __init__(self, limits: Limits, way_out: str = "", is_busy: Callable[[State], bool] = lambda _: False) -> None:
        """`way_out` ends the message that refuses an episode too many."""
        self._limits = limits
        self._way_out = way_out
        self._is_busy = is_busy
        # They are in the order of their last use, so that idle ones are quick to find.
        self._open: OrderedDict[str, tuple[float, State]] = OrderedDict()

    def _expire(self) -> None:
        deadline = time.monotonic() - self._limits.idle_seconds
        idle = []
        for name, (used, state) in self._open.items():
            if used >= deadline:
                break
            if not self._is_busy(state):
                idle.append(name)
        for name in idle:
            del self._open[name]

    def __len__(self) -> int:
        self._expire()
        return len(self._open)

    def states(self) -> list[State]:
        self._expire()
        return [state for _, state in self._open.values()]

    def open(self, new_state: Callable[[], State]) -> str:
        """Opens an episode and returns its id."""
        most = self._limits.episodes
        if len(self) >= most:
            raise HTTPException(429, f"{most:,} episodes are open. Close those that have ended{self._way_out}")
        name = secrets.token_urlsafe(16)
        self.put(name, new_state())
        return name

    def get(self, name: str) -> State:
        """Returns an episode's state, or raises the status 404."""
        self._expire()
        if name not in self._open:
            seconds = self._limits.idle_seconds
            raise HTTPException(404, f"the episode is unknown, closed, or was idle for {seconds:g} seconds")
        return self._open[name][1]

    def put(self, name: str, state: State) -> None:
        """Sets an episode's state, which counts as a use."""
        self._open[name] = time.monotonic(), state
        self._open.move_to_end(name)

    def close(self, name: str) -> None:
        self._open.pop(name, None)
