"""A player that acts by a user's plain function."""

import inspect
from collections.abc import Callable
from typing import Any

from reinforge.players.one_by_one import OneByOne
from reinforge.players.seat import PlayerKind, Seat


class Scripted(OneByOne):
    """Calls `script(observation)`, or `script(observation, info)` with the action mask in `info`."""

    def __init__(self, script: Callable[..., Any], seat: Seat) -> None:
        super().__init__(seat)
        self._script = script
        parameters = inspect.signature(script).parameters.values()
        by_name = (inspect.Parameter.KEYWORD_ONLY, inspect.Parameter.VAR_KEYWORD)
        self._arguments = sum(parameter.kind not in by_name for parameter in parameters)

    def choose(self, slot: int, observation: Any, info: dict[str, Any]) -> Any:
        arguments = (observation, info)[: self._arguments]
        return self._script(*arguments)


SCRIPT = PlayerKind(callable, Scripted)
