"""Carries log messages and errors from a worker process to the process that shows them."""

import logging
import sys
import traceback
from logging.handlers import BufferingHandler
from typing import Any

logger = logging.getLogger("reinforge")


class Messages(BufferingHandler):
    """A log handler that keeps the library's messages until they are sent to the main process."""

    def __init__(self) -> None:
        super().__init__(capacity=sys.maxsize)
        logger.addHandler(self)
        logger.setLevel(logging.INFO)
        logger.propagate = False

    def take(self) -> list[tuple[int, str]]:
        """Returns the level and the text of each message since the last call."""
        records = self.buffer
        self.buffer = []
        return [(record.levelno, record.getMessage()) for record in records]


def describe_failure(error: BaseException) -> str:
    """Returns the error's message, followed by the traceback of the user's code."""
    return f"{error}\n{''.join(traceback.format_exception(error.__cause__ or error))}"


def relayed(result: Any, messages: list[tuple[int, str]]) -> Any:
    """Logs another process's messages, then returns its result, or raises it if it is an exception."""
    for level, message in messages:
        logger.log(level, message)
    if isinstance(result, Exception):
        raise result
    return result
