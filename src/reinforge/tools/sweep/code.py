"""Notices that the user's code has changed since a sweep's earlier runs, whose scores would then be stale."""

import inspect
import json
import sys
from collections import defaultdict
from collections.abc import Collection, Mapping
from enum import Enum
from functools import cached_property, partial
from pathlib import Path
from types import FunctionType, SimpleNamespace
from typing import Any, get_args

import gymnasium as gym
import joblib
import numpy as np
from gymnasium.envs.registration import EnvSpec

from reinforge.core import registry
from reinforge.core.arguments import map_leaves
from reinforge.core.errors import SettingsError
from reinforge.core.files import replace_text
from reinforge.core.python_state import Children, own_attributes, walk
from reinforge.envs.lasting import is_handle
from reinforge.envs.layers import is_users_module
from reinforge.storage.yaml_form import read_settings, yaml_text
from reinforge.tools.sweep import bytecode
from reinforge.tools.sweep.jobs import RESULT

_CODE = "code.yaml"
_MOST_NAMED = 5
# An `enum.Flag` fills these as its members are combined.
_CACHES_OF_ENUMS = ("_value2member_map_", "_inverted_")


def _is_users(value: Any) -> bool:
    return isinstance(value, type | FunctionType) and is_users_module(str(value.__module__))


def _imported(path: str) -> Any:
    """Returns what `module:name` stands for, or None if that module is not imported."""
    module, _, name = path.partition(":")
    return own_attributes(sys.modules.get(module)).get(name.partition(".")[0])


def _is_users_object(value: Any) -> bool:
    return isinstance(value, SimpleNamespace) or (_is_users(type(value)) and not isinstance(value, type))


def _is_plain(key: Any) -> bool:
    if isinstance(key, tuple):
        return all(map(_is_plain, key))
    return isinstance(key, str | int | float | Enum)


def _data_in(value: Any) -> dict[str, Any]:
    """Returns the items of a container, or the attributes of one of the user's objects."""
    if isinstance(value, defaultdict):
        # Even reading from it adds keys.
        return {}
    if isinstance(value, dict):
        # The text of another key may hold its address.
        keys = [key if _is_plain(key) else place for place, key in enumerate(value)]
        return dict(zip(map(str, keys), value.values(), strict=True))
    if isinstance(value, list | tuple):
        return {str(place): item for place, item in enumerate(value)}
    return own_attributes(value) if _is_users_object(value) else {}


def _members(value: Any) -> dict[str, Any]:
    """Returns what a value leads to."""
    if isinstance(value, partial):
        arguments = {f"argument {place}": own for place, own in enumerate(value.args)}
        return arguments | value.keywords | {"its function": value.func, "its name": registry.path_of(value.func)}
    if isinstance(value, EnvSpec):
        target = value.entry_point
        name = target if isinstance(target, str) else registry.path_of(target)
        maker = _imported(target) if isinstance(target, str) else target
        return value.kwargs | {"its maker": maker, "its name": name, "its limit": value.max_episode_steps}
    if isinstance(value, staticmethod | classmethod):
        return {"function": value.__func__}
    if isinstance(value, cached_property):
        return {"function": value.func}
    if isinstance(value, property):
        return {"getter": value.fget}
    if inspect.ismethod(value):
        return {"function": value.__func__, "owner": value.__self__}
    if type(value) in (dict, list, tuple):
        return {name: item for name, item in _data_in(value).items() if not isinstance(item, int | float | str)}
    if not _is_users(value):
        wrapped = inspect.getattr_static(value, "__wrapped__", None)
        return _data_in(value) | {"its class": type(value), "wrapped": wrapped}
    if isinstance(value, FunctionType):
        return bytecode.read_by(value)
    bases = {f"base {place}": base for place, base in enumerate(value.__bases__)}
    return bases | dict(vars(value))


def _text_of(value: Any) -> str | None:
    """Returns what to compare of a value that holds no further data, or None if it is not compared."""
    if isinstance(value, int | float | str | np.number):
        return repr(value)
    if isinstance(value, set | frozenset):
        return repr(sorted(filter(None, map(_text_of, value))))
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        # joblib fails on a masked array.
        return str(joblib.hash(np.asarray(value)))
    return registry.path_of(value) if _is_users(value) else None


def _constants(members: dict[str, Any], variables: Collection[str], state: Collection[str]) -> list[Any]:
    """Returns the data in and below these members, without the `variables` and the objects' `state`."""

    def unchanging(named: dict[str, Any], changing: Collection[str]) -> Children:
        for name, own in named.items():
            if not (name.startswith("__") or name.rpartition(".")[2] in changing or is_handle(name, own)):
                yield name, own

    def inside(value: Any) -> Children:
        if value is members:
            return unchanging(members, variables)
        if _is_users_object(value):
            return unchanging(_data_in(value), [*variables, *state])
        return _data_in(value).items()

    # A walk meets each object once, and equal numbers may or may not be one object. So their holder lists them.
    holders = walk([("", members)], lambda value: [pair for pair in inside(value) if _data_in(pair[1])])
    texts = [(*path, name, _text_of(own)) for path, holder in holders for name, own in inside(holder)]
    return sorted(text for text in texts if text[-1])


def _named(word: str) -> list[Any]:
    """Returns what a setting's text may stand for: an env's id, a part's name or `module:name`."""
    found: list[Any] = [registry.registered(kind).get(word) for kind in get_args(registry.Kind)]
    return [*found, gym.registry.get(word.rpartition(":")[2]) or _imported(word)]


def _checksums(settings: Mapping[str, Any]) -> dict[str, str]:
    """Returns one for each function, class, partial and env id that the settings lead to, with its constants."""
    leaves: list[Any] = []
    map_leaves(leaves.append, dict(settings))
    roots = [root for leaf in leaves for root in (_named(leaf) if isinstance(leaf, str) else [leaf])]
    reached = [value for _, value in walk(enumerate(roots), lambda value: _members(value).items())]
    users = [value for value in reached if _is_users(value) or isinstance(value, partial | EnvSpec)]
    users += filter(_is_users_object, roots)
    variables = set(_CACHES_OF_ENUMS)
    state = {str(value.attrname) for value in reached if isinstance(value, cached_property)}
    for function in users:
        if isinstance(function, FunctionType):
            variables |= bytecode.assigned_by(function) | bytecode.filled_by(function)
            state |= bytecode.state_set_by(function)
    contents: dict[str, set[str]] = {}
    for value in users:
        instructions = bytecode.instructions_of(value) if isinstance(value, FunctionType) else []
        changing = variables | state if _is_users_object(value) else variables
        content = json.dumps([instructions, _constants(_members(value), changing, state)])
        path = value.id if isinstance(value, EnvSpec) else registry.path_of(value)
        contents.setdefault(path, set()).add(content)
    return {path: joblib.hash(sorted(own)) for path, own in contents.items()}


def refuse_changed_code(settings: Mapping[str, Any], out: Path) -> None:
    """Raises if the runs in a sweep's folder were trained by other code, and otherwise notes the present code."""
    file = out / _CODE
    # Another version of Python compiles the same source to other instructions.
    python = sys.implementation.cache_tag
    present = _checksums(settings)
    earlier = read_settings(file).get(python, {}) if file.exists() else {}
    changed = sorted(path for path, checksum in present.items() if earlier.get(path, checksum) != checksum)
    if changed and (any(out.rglob(RESULT)) or any(out.rglob("checkpoint.json"))):
        raise SettingsError(
            f"--out: the code of {', '.join(changed[:_MOST_NAMED])} has changed since the runs in {out} were trained, "
            f"so their scores may no longer hold. Use a new folder, or delete {file} to keep those runs."
        )
    replace_text(file, yaml_text({python: earlier | present}))
