"""Hearing of failures in other processes, and the budget for replacing those."""

import logging
import sys
import traceback
from logging.handlers import BufferingHandler
from typing import Any

from reinforge.errors import EnvError

logger = logging.getLogger("reinforge")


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


class Messages(BufferingHandler):
    """Keeps the library's log messages, for the process that shows them."""

    def __init__(self) -> None:
        super().__init__(capacity=sys.maxsize)
        logger.addHandler(self)
        logger.setLevel(logging.INFO)
        logger.propagate = False

    def take(self) -> list[tuple[int, str]]:
        records, self.buffer = self.buffer, []
        return [(record.levelno, record.getMessage()) for record in records]


def describe_failure(error: BaseException) -> str:
    """The message, then the traceback of the user's code."""
    return f"{error}\n{''.join(traceback.format_exception(error.__cause__ or error))}"


def relayed(result: Any, messages: list[tuple[int, str]]) -> Any:
    """Logs what another process logged, and returns or raises what it answered."""
    for level, message in messages:
        logger.log(level, message)
    if isinstance(result, Exception):
        raise result
    return result
