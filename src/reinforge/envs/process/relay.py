"""Carry log messages and failures from another process to the one that shows them."""

import logging
import sys
import traceback
from logging.handlers import BufferingHandler
from typing import Any

logger = logging.getLogger("reinforge")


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
