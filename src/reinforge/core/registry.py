"""Finds classes and functions by a registered name or as `module:name`, in this process or another."""

import importlib
import inspect
import itertools
import pickle
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import PurePath
from typing import Any, Literal, TypeVar, get_args

import cloudpickle

from reinforge.core.errors import CheckpointError, SettingsError
from reinforge.core.scripts import main_module
from reinforge.core.settings import suggestion

Kind = Literal[
    "algorithm",
    "encoder",
    "body",
    "memory",
    "head",
    "distribution",
    "connector",
    "exploration",
    "optimizer",
    "loss",
    "callback",
    "tracker",
]
Factory = TypeVar("Factory", bound=Callable[..., Any])

_registered: dict[str, dict[str, Callable[..., Any]]] = defaultdict(dict)
# Classes that were passed as objects, by path. One that was defined inside a function cannot be imported again.
_passed: dict[str, Callable[..., Any]] = {}
_used: dict[str, Callable[..., Any]] = {}


def register(kind: Kind, name: str) -> Callable[[Factory], Factory]:
    """Returns a class decorator that registers a part under `name`.

    Settings can then use the name, and `load` accepts it without `trust_code`.
    """
    if kind not in get_args(Kind):
        raise SettingsError(f"'{kind}' is not a kind of part. {suggestion(kind, get_args(Kind))}")

    def add(factory: Factory) -> Factory:
        taken = _registered[kind].get(name)
        if taken is not None and path_of(taken) != path_of(factory):
            raise SettingsError(f"the {kind} name '{name}' is taken by {path_of(taken)}")
        _registered[kind][name] = factory
        return factory

    return add


def registered(kind: Kind) -> Mapping[str, Callable[..., Any]]:
    """Returns the parts of this kind, by their registered names."""
    return _registered[kind]


def path_of(target: object) -> str:
    """Returns the object's path as `module:name`. The path contains a `<` if the object cannot be imported."""
    name = getattr(target, "__qualname__", f"<{type(target).__name__}>")
    owner = getattr(target, "__self__", None)
    if inspect.ismethod(target) and not inspect.isclass(owner):
        name = f"<method {name}>"
    return f"{getattr(target, '__module__', '')}:{name}"


def import_path(path: str) -> Any:
    """Imports `module:name` and returns the object. Raises a `SettingsError` if that fails."""
    module, _, name = path.partition(":")
    if "<" in name:
        raise SettingsError(
            f"{path} cannot be imported, as it is no function or class at the top level of a module. Give it a name "
            "there, and write that as module:name in the run's config.yaml"
        )
    if not all(word.isidentifier() for word in module.split(".")) or module.endswith(".py"):
        raise SettingsError(f"{path} should name a module, not a file, as in {PurePath(module).stem}:{name}")
    try:
        if module == "__main__":
            target = main_module(name)
        else:
            target = importlib.import_module(module)
        for attribute in name.split("."):
            target = getattr(target, attribute)
    except (ImportError, AttributeError, ValueError) as error:
        raise SettingsError(f"cannot import {path}: {error}") from error
    return target


def write_function(function: Any) -> Any:
    """Returns a function's path, and remembers it so that this process finds it even if it cannot be imported."""
    if function is None or isinstance(function, str | tuple):
        return function
    stem = path_of(function)
    path = stem
    # Lambdas of one scope, and classes from one factory, have the same path, so they are numbered.
    for count in itertools.count(2):
        if "<" not in path or _passed.get(path, function) is function:
            break
        path = f"{stem}<{count}>"
    return remember(path, function)


def remember(path: str, function: Any) -> str:
    """Lets this process find the function by this path, and returns the path."""
    _passed[path] = function
    return path


def find_function(given: str | Callable[..., Any]) -> Callable[..., Any]:
    """Undoes `write_function`, and notes the function for `catalog`."""
    if not isinstance(given, str):
        return given
    _used[given] = _passed.get(given) or import_path(given)
    return _used[given]


Catalog = list[tuple[str | None, str, bytes]]


def catalog() -> Catalog:
    """Returns the user's parts and functions, pickled for `adopt` in another process.

    Each entry has the part's kind, or None if it is named by its path.
    """
    named: list[tuple[str | None, str, Callable[..., Any]]] = []
    for part_kind, factories in _registered.items():
        named += [(part_kind, name, factory) for name, factory in factories.items()]
    named += [(None, path, function) for path, function in _used.items()]
    entries: Catalog = []
    # Each is pickled separately, since one that cannot be pickled may belong to another run. If this run does need it,
    # the other process reports it as missing.
    for kind, name, factory in named:
        if not path_of(factory).startswith("reinforge."):
            with suppress(TypeError, pickle.PicklingError):
                entries.append((kind, name, cloudpickle.dumps(factory)))
    return entries


def adopt(entries: Catalog) -> None:
    """Registers the entries that `catalog` returned in another process."""
    for kind, name, pickled in entries:
        with suppress(ImportError, AttributeError):
            factory = pickle.loads(pickled)
            if kind is None:
                _passed[name] = factory
            else:
                _registered[kind][name] = factory


def name_of(kind: Kind, factory: Callable[..., Any]) -> str:
    """Returns the name under which a part is registered, or else its path."""
    for name, candidate in _registered[kind].items():
        if candidate is factory:
            return name
    return str(write_function(factory))


def find(kind: Kind, name: str, trust_code: bool = True) -> Callable[..., Any]:
    """Returns the part with this registered name or `module:name`. A path is imported only with `trust_code`."""
    if name in _registered[kind]:
        return _registered[kind][name]
    if ":" not in name:
        raise SettingsError(
            f"there is no {kind} named '{name}'. {suggestion(name, _registered[kind])} "
            "Your own is given as module:name, or by a name that is registered before it is used."
        )
    if not trust_code:
        raise CheckpointError(f"the policy's {kind} is the code {name}. Pass trust_code=True to import and run it.")
    return find_function(name)
