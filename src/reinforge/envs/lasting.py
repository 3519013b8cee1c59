"""Saves and restores the plain attributes of an env, such as the count of steps that a curriculum follows.

Replaying an episode restores all that began with its reset. This restores what lasts from earlier episodes.
"""

import json
import re
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from reinforge.envs.layers import attributes_in

HANDLE = re.compile(r"(^|_)(pid|fd|port|handle|client|uid|process|tmp|temp|tmpdir|tempdir)(_|$)", re.IGNORECASE)
"""A name for something that belongs to one process, and would mean something else in another."""
_MOST_VALUES = 10_000
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set}


class _NotPlain(Exception):
    pass


def _encoded(value: Any, room: list[int]) -> Any:
    """Returns the value as JSON data that keeps its types. `room` counts down the values that may still follow."""
    kind = type(value)
    room[0] -= value.size if kind is np.ndarray else 1
    if room[0] < 0:
        raise _NotPlain
    if value is None or kind in (bool, int, float, str):
        return value
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biuf":
        return ["array" if kind is np.ndarray else "scalar", value.dtype.str, value.shape, value.tolist()]
    if kind in _SEQUENCES.values():
        return [kind.__name__, [_encoded(item, room) for item in value]]
    if kind is deque:
        return ["deque", [_encoded(item, room) for item in value], value.maxlen]
    if kind is dict:
        return ["dict", [_encoded(item, room) for item in value.items()]]
    raise _NotPlain


def _decoded(data: Any) -> Any:
    if not isinstance(data, list):
        return data
    if data[0] in ("array", "scalar"):
        array = np.array(data[3], data[1]).reshape(data[2])
        return array if data[0] == "array" else array[()]
    items = [_decoded(item) for item in data[1]]
    if data[0] == "deque":
        return deque(items, data[2])
    return dict(items) if data[0] == "dict" else _SEQUENCES[data[0]](items)


def plain_state(env: Any) -> dict[str, str]:
    """Returns the text of each small attribute that is made of numbers and strings, by its path."""
    state = {}
    for path, holder, name in attributes_in(env):
        if not HANDLE.search(name):
            with suppress(_NotPlain, RecursionError):
                state[path] = json.dumps(_encoded(holder[name], [_MOST_VALUES]))
    return state


def changed_since(earlier: Mapping[str, str], env: Any) -> dict[str, str]:
    """Returns the part of the env's plain state that is not as it was."""
    return {path: text for path, text in plain_state(env).items() if earlier.get(path) != text}


def restore(env: Any, state: Mapping[str, str]) -> bool:
    """Gives the env these attributes, and returns whether any of them was different."""
    present = plain_state(env) if state else {}
    wanted = {path: text for path, text in state.items() if present.get(path, text) != text}
    for path, holder, name in attributes_in(env) if wanted else ():
        if path in wanted:
            _assign(holder, name, _decoded(json.loads(wanted[path])))
    return bool(wanted)


def replayed(env: Any, state: Mapping[str, str], replay: Callable[[], bool]) -> bool:
    """Brings an env back to where it was saved, and returns whether its episode in progress came back too."""
    is_restored = replay()
    if restore(env, state):
        # The episode may have depended on what lasts. Playing it again counts its steps twice, which is then undone.
        is_restored = replay()
        restore(env, state)
    return is_restored


def _assign(holder: dict[str, Any], name: str, value: Any) -> None:
    """Changes a container in place, since something else may refer to it, as a simulator does to its arrays."""
    old = holder[name]
    if type(old) is not type(value):
        holder[name] = value
    elif isinstance(old, np.ndarray) and old.flags.writeable and (old.shape, old.dtype) == (value.shape, value.dtype):
        old[...] = value
    elif isinstance(old, list | deque):
        old.clear()
        old.extend(value)
    elif isinstance(old, dict | set):
        old.clear()
        old.update(value)
    else:
        holder[name] = value
