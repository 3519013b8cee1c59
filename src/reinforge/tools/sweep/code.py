"""Notices that the user's code has changed since a sweep's earlier runs, whose scores would then be stale."""

import dis
import inspect
import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, get_args

import gymnasium as gym
import joblib
from gymnasium.envs.registration import EnvSpec

from reinforge.core import registry
from reinforge.core.arguments import map_leaves
from reinforge.core.errors import SettingsError
from reinforge.core.files import replace_text
from reinforge.core.python_state import own_attributes, walk
from reinforge.envs.lasting import is_handle
from reinforge.envs.layers import is_users_module
from reinforge.storage.yaml_form import read_settings, yaml_text
from reinforge.tools.sweep.jobs import RESULT

_CODE = "code.yaml"
_MOST_NAMED = 5


def _codes(code: CodeType) -> Iterator[CodeType]:
    """Yields a function's code, and that of the functions and comprehensions within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _instructions(function: FunctionType) -> list[Any]:
    """Returns what a function does, without its comments and its place in a file or a cell."""
    parts: list[Any] = []
    for code in _codes(function.__code__):
        parts += [code.co_code.hex(), code.co_names]
        for constant in code.co_consts:
            if isinstance(constant, frozenset):
                parts.append(sorted(map(repr, constant)))
            elif not isinstance(constant, CodeType):
                parts.append(repr(constant))
    return parts


def _operands(function: FunctionType, *operations: str) -> set[str]:
    """Returns the names to which a function applies these operations."""
    steps = (step for code in _codes(function.__code__) for step in dis.get_instructions(code))
    return {step.argval for step in steps if step.opname in operations}


def _assigned_by(function: FunctionType) -> set[str]:
    """Returns the names that a function assigns in a module, a closure or a class, as it does to a counter."""
    steps = [step for code in _codes(function.__code__) for step in dis.get_instructions(code) if step.opname != "COPY"]
    on_self = [step for owner, step in pairwise(steps) if owner.argrepr.endswith("self")]
    of_self = {step.argval for step in on_self if step.opname.endswith("_ATTR")}
    enclosed = _operands(function, "STORE_DEREF") & set(function.__code__.co_freevars)
    return enclosed | _operands(function, "STORE_GLOBAL") | (_operands(function, "STORE_ATTR") - of_self)


def _read_by(function: FunctionType) -> dict[str, Any]:
    """Returns a function's default arguments, and what it names in its closure, its module and the user's others."""
    names = sorted({name for code in _codes(function.__code__) for name in code.co_names})
    # An attribute, as in `self.reward`, has nothing to do with a global of that name.
    loaded = sorted(_operands(function, "LOAD_GLOBAL", "LOAD_NAME"))
    read = {name: function.__globals__[name] for name in loaded if name in function.__globals__}
    for alias, module in list(read.items()):
        if isinstance(module, ModuleType) and is_users_module(module.__name__):
            read |= {f"{alias}.{name}": vars(module)[name] for name in names if name in vars(module)}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        # A variable that has no value yet has an empty cell.
        with suppress(ValueError):
            read[name] = cell.cell_contents
    read |= {f"default {place}": value for place, value in enumerate(function.__defaults__ or ())}
    return read | (function.__kwdefaults__ or {})


def _is_users(value: Any) -> bool:
    return isinstance(value, type | FunctionType) and is_users_module(str(value.__module__))


def _imported(path: str) -> Any:
    """Returns what `module:name` stands for, or None if that module is not imported."""
    module, _, name = path.partition(":")
    return own_attributes(sys.modules.get(module)).get(name.partition(".")[0])


def _members(value: Any) -> dict[str, Any]:
    """Returns what a value leads to. Of an object, that is only its class, since using it changes its attributes."""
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
    if not _is_users(value):
        return {"class": type(value), "wrapped": inspect.getattr_static(value, "__wrapped__", None)}
    if isinstance(value, FunctionType):
        return _read_by(value)
    bases = {f"base {place}": base for place, base in enumerate(value.__bases__)}
    return bases | dict(vars(value))


def _is_constant(name: str, value: Any) -> bool:
    """Lists and dicts are left out, as code also uses them for its logs and caches."""
    if isinstance(value, tuple):
        return all(_is_constant(name, item) for item in value)
    return isinstance(value, int | float | str) and not name.startswith("__") and not is_handle(name, value)


def _named(word: str) -> list[Any]:
    """Returns what a setting's text may stand for: an env's id, a part's name or `module:name`."""
    found: list[Any] = [registry.registered(kind).get(word) for kind in get_args(registry.Kind)]
    return [*found, gym.registry.get(word.rpartition(":")[2]) or _imported(word)]


def _checksums(settings: Mapping[str, Any]) -> dict[str, str]:
    """Returns one for each function, class, partial and env id that the settings lead to, with its constants."""
    leaves: list[Any] = []
    map_leaves(leaves.append, dict(settings))
    roots = [root for leaf in leaves for root in (_named(leaf) if isinstance(leaf, str) else [leaf])]
    reached = walk(enumerate(roots), lambda value: _members(value).items())
    users = [value for _, value in reached if _is_users(value) or isinstance(value, partial | EnvSpec)]
    variables = {name for value in users if isinstance(value, FunctionType) for name in _assigned_by(value)}
    contents: dict[str, set[str]] = {}
    for value in users:
        members = {name: own for name, own in _members(value).items() if name.rpartition(".")[2] not in variables}
        constants = {name: own for name, own in members.items() if _is_constant(name, own)}
        instructions = _instructions(value) if isinstance(value, FunctionType) else []
        content = json.dumps([instructions, constants], sort_keys=True)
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
