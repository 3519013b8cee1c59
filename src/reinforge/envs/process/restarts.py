"""The budget for replacing processes that fail."""

import logging

from reinforge.core.errors import EnvError

logger = logging.getLogger("reinforge")

TIMEOUTS_TO_REPLAY = 10
"""The time limit for replaying the episodes in progress when a run resumes, in multiples of `env_timeout`."""


class OutOfRestarts(EnvError):
    """A process has failed, and `max_restarts` allows no further replacement."""


class Restarts:
    """A counter of replaced processes that enforces `max_restarts`."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._earlier = 0
        self.count = 0
        """The number of replacements since the run was started or resumed."""

    def resume(self, total: int) -> None:
        """Takes over the total of the run so far. Those replacements do not count against the limit."""
        self._earlier = total

    @property
    def total(self) -> int:
        return self._earlier + self.count

    def spend(self, who: str, cause: str) -> None:
        """Counts one replacement and warns about it, or raises if the limit is reached."""
        if self.count >= self._limit:
            raise OutOfRestarts(f"{who} failed, and max_restarts ({self._limit}) are used up: {cause.rstrip()}")
        self.count += 1
        logger.warning(f"{who} failed and is replaced: {cause.rstrip()}")
