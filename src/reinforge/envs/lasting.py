"""Saves and restores the plain attributes of an env, such as the count of steps that a curriculum follows.

Replaying an episode restores all that began with its reset. This restores what lasts from earlier episodes.
"""

import json
import re
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Self

import numpy as np

from reinforge.core.python_state import refill
from reinforge.envs.layers import attributes_in, holders_in
from reinforge.envs.plain_values import NotPlain, decoded, encoded
from reinforge.envs.randomness import has_state, set_state
from reinforge.spaces.leaves import Array

PlainState = dict[str, str]
# A name's last word says what it holds: `server_port` is a port, and `port_capacity` is none.
_HANDLE = re.compile(r"(^|_)(pid|port|client|process)(_id|_number|_\d+)?_*$", re.IGNORECASE)
# Such a name may also hold several, as the two ends of a pipe.
_HANDLES = re.compile(r"(^|_)(fd|handle|uid)(_|$)", re.IGNORECASE)
_TEMPORARY = re.compile(r"(^|_)(tmp|temp|tmpdir|tempdir)(_|$)", re.IGNORECASE)


def _numbers_in(value: Any) -> list[Any]:
    """Returns the items of a container that holds only numbers, such as a controller's gains. Any other has none."""
    if isinstance(value, np.ndarray) and value.ndim:
        items = list(value.flat[:1])
    elif isinstance(value, dict):
        items = list(value.values())
    else:
        items = list(value) if isinstance(value, list | tuple) else []
    return items if all(isinstance(item, int | float | np.number) for item in items) else []


def is_handle(name: str, value: Any) -> bool:
    """Returns whether a variable seems to belong to one process, so that it would mean something else in another."""
    if isinstance(value, float | np.floating):
        return False
    if _HANDLES.search(name):
        return not any(isinstance(number, float | np.floating) for number in _numbers_in(value))
    if _HANDLE.search(name):
        return not _numbers_in(value)
    # Unless it holds a path, `temp` is a temperature.
    return bool(_TEMPORARY.search(name) and re.search(r"[/\\]", repr(value)))


def plain_state(env: Any) -> PlainState:
    """Returns the text of each small attribute that is made of numbers and strings, by its path."""
    state = {}
    for path, name, value in attributes_in(env):
        if not is_handle(str(name), value):
            with suppress(NotPlain, RecursionError):
                state[path] = json.dumps(encoded(value))
    return state


def restore(env: Any, state: Mapping[str, str]) -> bool:
    """Gives the env these attributes, and returns whether any of them was different."""
    if not state:
        return False
    present = plain_state(env)
    holders = dict(holders_in(env))
    has_changed = False
    for path, text in state.items():
        owner, _, name = path.rpartition(".")
        # An attribute that is not plain in this process, such as a connection that was None, stays as it is.
        is_settable = owner in holders and (path in present or name not in holders[owner])
        # An enum or a generator is made from the one that is there.
        for kind in ('["enum"', '["generator"'):
            is_settable &= not text.startswith(kind) or present.get(path, "").startswith(kind)
        if is_settable and present.get(path) != text:
            _assign(holders[owner], name, decoded(json.loads(text)))
            has_changed = True
    return has_changed


class LastingState:
    """What has changed in each of an adapter's envs since their first reset."""

    def __init__(self, envs: Sequence[Any]) -> None:
        self._envs = list(envs)
        self._at_start = [{path: hash(text) for path, text in plain_state(env).items()} for env in envs]

    def always_read(self, names: Collection[str]) -> None:
        """Makes the attributes with these names count as changed from now on."""
        self._at_start = [
            {path: checksum for path, checksum in at_start.items() if path.rpartition(".")[2] not in names}
            for at_start in self._at_start
        ]

    def read(self) -> list[PlainState]:
        """Returns the attributes of each env that have changed."""
        return [
            {path: text for path, text in plain_state(env).items() if at_start.get(path) != hash(text)}
            for env, at_start in zip(self._envs, self._at_start, strict=True)
        ]

    def restore(self, states: Sequence[PlainState]) -> None:
        """Gives each env the attributes that `read` returned for it."""
        for env, state in zip(self._envs, states, strict=False):
            restore(env, state)


@dataclass
class Kept:
    """What new envs take over when they must start anew, since an env that has failed cannot be asked."""

    lasting: list[Any] = field(default_factory=list)
    """What the envs kept from one episode to the next, as of the last checkpoint."""
    newer: dict[str, Any] = field(default_factory=dict)
    """The attributes that the run has set since then."""

    def state_dict(self) -> dict[str, Any]:
        # The run stores the values, and sets them again on resuming.
        return {"lasting": self.lasting, "newer": list(self.newer)}

    @classmethod
    def of(cls, state: Mapping[str, Any], attributes: Mapping[str, Any]) -> Self:
        """Reads a `state_dict`. `attributes` has all that the run has set."""
        newer = {name: value for name, value in attributes.items() if name in state["newer"]}
        return cls(state["lasting"], newer)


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
    old: Any = holder.get(name)
    is_same_sequence = isinstance(old, list | deque) and type(old) is type(value)
    is_dict = isinstance(old, dict) and isinstance(value, dict)
    if has_state(old) and value is not None:
        set_state(old, value)
    elif isinstance(old, Enum) and isinstance(value, str):
        holder[name] = type(old)[value]
    elif isinstance(old, np.ndarray) and _fits(value, old):
        old[...] = value
    elif is_same_sequence or is_dict:
        refill(old, value)
    else:
        holder[name] = value


def _fits(value: Any, array: Array) -> bool:
    same_form = isinstance(value, np.ndarray) and (value.shape, value.dtype) == (array.shape, array.dtype)
    return same_form and array.flags.writeable
