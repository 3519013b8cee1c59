"""A player that acts by a user's plain function."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from reinforge.players.one_by_one import OneByOne, Turn
from reinforge.players.seat import PlayerKind, Seat

_BY_NAME = ("info", "reward")


def arguments_of(function: Callable[..., Any]) -> tuple[list[str], list[str]]:
    """Returns the fields of a `Turn` that a function takes by position, and those that it takes by name.

    The observation comes first. A second parameter without a default is the info, whatever its name.
    """
    parameters = list(inspect.signature(function).parameters.values())
    positional = [own for own in parameters if own.kind not in (own.KEYWORD_ONLY, own.VAR_KEYWORD)]
    by_position = ["observation"] if positional else []
    by_name = [own.name for own in parameters if own.name in _BY_NAME and own not in positional[:1]]
    for second in positional[1:2]:
        if second.name in _BY_NAME:
            by_position.append(second.name)
        elif second.default is second.empty:
            by_position.append("info")
    return by_position, [name for name in by_name if name not in by_position]


def call_with(function: Callable[..., Any], arguments: tuple[list[str], list[str]], turn: Turn) -> Any:
    """Calls a function with the fields of the turn that `arguments_of` has found."""
    by_position, by_name = arguments
    return function(*[getattr(turn, name) for name in by_position], **{name: getattr(turn, name) for name in by_name})


class Scripted(OneByOne):
    """Calls one function for all its agents."""

    def __init__(self, script: Callable[..., Any], seat: Seat) -> None:
        super().__init__(seat)
        self._script = script
        self._arguments = arguments_of(script)

    def choose(self, turn: Turn) -> Any:
        return call_with(self._script, self._arguments, turn)


def _is_function(given: Any) -> bool:
    if isinstance(given, partial):
        return _is_function(given.func)
    return inspect.isroutine(given) and not inspect.ismethod(given)


SCRIPT = PlayerKind(_is_function, Scripted)
