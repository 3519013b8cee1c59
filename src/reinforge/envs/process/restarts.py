"""The budget for replacing processes that fail."""

import logging

from reinforge.core.errors import EnvError

logger = logging.getLogger("reinforge")

TIMEOUTS_TO_REPLAY = 10
"""On resuming, playing the episodes in progress again may take so many times `env_timeout`."""


class OutOfRestarts(EnvError):
    pass


class Restarts:
    def __init__(self, limit: int) -> None:
        self._limit, self._earlier = limit, 0
        self.count = 0
        """Since the run was started or resumed."""

    def resume(self, total: int) -> None:
        self._earlier = total

    @property
    def total(self) -> int:
        return self._earlier + self.count

    def spend(self, who: str, cause: str) -> None:
        """Allows one replacement with a warning, or raises."""
        if self.count >= self._limit:
            raise OutOfRestarts(f"{who} failed, and max_restarts ({self._limit}) are used up: {cause.rstrip()}")
        self.count += 1
        logger.warning(f"{who} failed and is replaced: {cause.rstrip()}")
