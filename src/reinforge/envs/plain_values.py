"""Writes the plain values that an env holds as JSON data, and reads them back with their types."""

import base64
from collections import Counter, OrderedDict, defaultdict, deque
from datetime import date, datetime
from enum import Enum
from typing import Any

import numpy as np

from reinforge.envs.randomness import has_state, state_of

_MOST_VALUES = 10_000
_NUMBERS_FOR_ONE_VALUE = 100
"""An array is quick to write, so this many of its numbers count as one value."""
_SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, Counter, OrderedDict)}
_TIMES: dict[str, Any] = {kind.__name__: kind for kind in (date, datetime)}
_FACTORIES = (int, float, bool, str, list, set, dict)


class NotPlain(Exception):
    """The value is too large, or holds an object that cannot be made again."""


def encoded(value: Any) -> Any:
    """Returns the value as JSON data, or raises `NotPlain`."""
    if isinstance(value, Enum):
        return ["enum", value.name]
    if has_state(value):
        return ["generator", encoded(state_of(value))]
    if type(value) is defaultdict and value.default_factory not in _FACTORIES:
        # Its items can still be put into the one that the env's constructor makes.
        value = dict(value)
    return _encoded(value, [_MOST_VALUES])


def _encoded(value: Any, room: list[float]) -> Any:
    """Encodes a value or a part of one. `room` counts down the values that may still follow."""
    kind = type(value)
    cost = 1.0
    if kind is np.ndarray:
        cost += value.size / _NUMBERS_FOR_ONE_VALUE
    room[0] -= cost
    if room[0] < 0:
        raise NotPlain
    if value is None or kind in (bool, int, float, str):
        return value
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufMmU":
        content = base64.b64encode(value.tobytes()).decode()
        return ["array" if kind is np.ndarray else "scalar", value.dtype.str, value.shape, content]
    if kind in _TIMES.values():
        return [kind.__name__, value.isoformat()]
    if kind in _SEQUENCES.values():
        return [kind.__name__, [_encoded(item, room) for item in value]]
    if kind in _MAPPINGS.values():
        return [kind.__name__, [_encoded(item, room) for item in value.items()]]
    if kind is deque:
        return ["deque", [_encoded(item, room) for item in value], value.maxlen]
    if kind is defaultdict and value.default_factory in _FACTORIES:
        return ["defaultdict", [_encoded(item, room) for item in value.items()], value.default_factory.__name__]
    raise NotPlain


def decoded(data: Any) -> Any:
    """Returns the value. For a member of an enum that is its name, and for a random generator its state."""
    if not isinstance(data, list):
        return data
    kind = data[0]
    if kind in ("enum", "generator"):
        return decoded(data[1])
    if kind in ("array", "scalar"):
        array = np.ndarray(data[2], data[1], bytearray(base64.b64decode(data[3])))
        return array if kind == "array" else array[()]
    if kind in _TIMES:
        return _TIMES[kind].fromisoformat(data[1])
    items = [decoded(item) for item in data[1]]
    if kind == "deque":
        return deque(items, data[2])
    if kind == "defaultdict":
        factories = {factory.__name__: factory for factory in _FACTORIES}
        return defaultdict(factories[data[2]], items)
    if kind in _MAPPINGS:
        return _MAPPINGS[kind](dict(items))
    return _SEQUENCES[kind](items)
