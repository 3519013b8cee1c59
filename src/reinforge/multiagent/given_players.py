"""The types of the settings that take players, and how those are stored."""

import copy
import inspect
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, PlainSerializer, PlainValidator

from reinforge.core.registry import path_of, remember, write_function
from reinforge.players.controller import CONTROLLER
from reinforge.players.kinds import WHAT_PLAYS, kind_of
from reinforge.players.predictor import PREDICTOR
from reinforge.players.searchers import is_searcher
from reinforge.players.uniform import RANDOM

BASELINE = "baseline"
"""The name of a baseline that was given none."""
PRETRAINED = "pretrained"
"""As a baseline, this stands for the run's language model without any of its training."""


def is_built_in(name: str) -> bool:
    """Returns whether this is the name of one of the library's own players."""
    return name == RANDOM or is_searcher(name)


def is_path(given: Any) -> bool:
    """Returns whether a player is given as a run, a checkpoint or a file, and not as code."""
    if isinstance(given, str):
        return not is_built_in(given) and (":" not in given or os.path.isabs(given) or os.path.exists(given))
    return isinstance(given, os.PathLike)


def _read_player(given: Any) -> Any:
    if is_path(given):
        # The run may be resumed from another working folder.
        return str(Path(given).absolute())
    if not isinstance(given, str) and kind_of(given) is None:
        raise ValueError(f"should be {WHAT_PLAYS}, but is {given!r:.80}")
    return given


def is_pretrained(given: Any) -> bool:
    return isinstance(given, str) and given == PRETRAINED


def _read_baseline(given: Any) -> Any:
    return given if is_pretrained(given) else _read_player(given)


def write_player(player: Any) -> Any:
    """Returns the name that finds the player again.

    An object has a lasting one only as a variable of its class's module. A script's own variables may be bound anew for
    each run. So any other object is named by its content, and a copy of it is kept for this process.
    """
    path = path_of(player)
    if isinstance(player, str) or "<" not in path or inspect.isfunction(player) or inspect.isclass(player):
        return write_function(player)
    module = type(player).__module__
    if module != "__main__":
        for name, value in getattr(sys.modules.get(module), "__dict__", {}).items():
            if value is player:
                return f"{module}:{name}"
    if CONTROLLER.recognises(player) and not PREDICTOR.recognises(player):
        import joblib

        # What cannot be pickled is told from others by a number instead.
        with suppress(Exception):
            return remember(f"{path}<{joblib.hash(player)[:8]}>", copy.deepcopy(player))
    return write_function(player)


def _named(given: Any) -> Any:
    if given is None:
        return {}
    if isinstance(given, Mapping):
        return given
    if isinstance(given, list | tuple):
        return {str(number): player for number, player in enumerate(given, 1)}
    return {BASELINE: given}


AnyPlayer = Annotated[Any, PlainValidator(_read_player), PlainSerializer(write_player)]
NamedPlayers = Annotated[dict[str, AnyPlayer], BeforeValidator(_named)]
"""Players by name. A lone one, or a list, may stand in their place."""
_Baseline = Annotated[Any, PlainValidator(_read_baseline), PlainSerializer(write_player)]
Baselines = Annotated[dict[str, _Baseline], BeforeValidator(_named)]
