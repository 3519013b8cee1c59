"""The columns that come from infos. One stores each step's info as bytes, for a `compute_reward` that reads it."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from reinforge.spaces.leaves import Array

INFO = "step_info"
"""The ragged column with the info that came with each row's observation."""

GIVEN = "info/given"
"""The column of objects with that same info as the env gave it, for players. It is never stored."""
SPENT = "info/spent"
"""The column [rows, constraints] with the sum of each constraint's cost over the episode so far."""

_ARRAY = "$array"
_MOST_NUMBERS = 256


def _plain(value: Any) -> Any:
    """Returns a value that JSON cannot hold in a form that it can.

    Pictures and other objects would fill the replay buffer, and become None.
    """
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray) and value.size <= _MOST_NUMBERS:
        return {_ARRAY: value.tolist()}
    if isinstance(value, Mapping):
        return dict(value)
    return None


def _restored(entries: dict[str, Any]) -> Any:
    if _ARRAY in entries:
        return np.array(entries[_ARRAY])
    return entries


_ENCODER = json.JSONEncoder(default=_plain, skipkeys=True, separators=(",", ":"))
_DECODER = json.JSONDecoder(object_hook=_restored)


def info_cell(info: Any) -> Array:
    """Returns an info as JSON, in a uint8 array [bytes]."""
    return np.frombuffer(_ENCODER.encode(info or {}).encode(), np.uint8)


def infos_in(cells: Array) -> Array:
    """Returns an array of dicts, as Stable-Baselines3 gives to `compute_reward`."""
    return np.fromiter((_DECODER.decode(cell.tobytes().decode()) for cell in cells), object, len(cells))


class _Spy(dict[str, Any]):
    """An empty info that notices being read."""

    was_read = False

    def __getitem__(self, key: str) -> Any:
        self.was_read = True
        raise KeyError(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.was_read = True
        return default

    def __contains__(self, key: object) -> bool:
        self.was_read = True
        return False

    def __iter__(self) -> Iterator[str]:
        self.was_read = True
        return iter(())

    def __len__(self) -> int:
        self.was_read = True
        return 0


def reads_info(function: Callable[[Array, Array, Any], Any], goal_shape: tuple[int, ...]) -> bool:
    """Tries a function `(achieved_goal, desired_goal, info)` at the goal and away from it, alone and in a batch."""
    spy = _Spy()
    achieved = np.zeros(goal_shape, np.float32)
    for desired in (achieved, achieved + 1):
        with suppress(Exception), np.errstate(all="ignore"):
            function(achieved[None], desired[None], np.fromiter([spy], object))
        with suppress(Exception), np.errstate(all="ignore"):
            function(achieved, desired, spy)
    return spy.was_read
