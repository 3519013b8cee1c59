"""Carries to a run's process what only the sweep's own process knows, such as the classes of a notebook's cells."""

import importlib
import inspect
import os
import pickle
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import cloudpickle
import gymnasium as gym
import joblib
import numpy as np
from gymnasium.envs.registration import EnvSpec

from reinforge.core import registry
from reinforge.core.arguments import is_data, map_leaves
from reinforge.core.errors import SettingsError
from reinforge.core.parts import Part
from reinforge.core.scripts import running_script
from reinforge.core.settings import Settings
from reinforge.data.datasets import frames
from reinforge.envs.module_state import ModuleState
from reinforge.envs.wrappers import Wrapper
from reinforge.multiagent.given_players import write_player
from reinforge.players.kinds import kind_of

_MAIN = "__main__:"
_PLAIN = bool | int | float | str | None


def as_tree(value: Any) -> Any:
    """Returns settings as nested dicts and lists, whose leaves may be arrays, classes and functions."""
    if isinstance(value, Settings):
        value = value.as_group()
    elif isinstance(value, Part):
        value = value.write()
    elif isinstance(value, Wrapper):
        value = {"name": value.name, **value.arguments} if value.arguments else value.name
    if isinstance(value, Mapping):
        return {key: as_tree(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(as_tree, value))
    if isinstance(value, np.generic):
        return value.item()
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def described(tree: Any) -> Any:
    """Returns the tree as plain data, with a checksum for each array and a path for each piece of code."""

    def describe(value: Any) -> Any:
        if is_data(value):
            content = value.numpy(force=True) if hasattr(value, "detach") else value
            return f"{type(value).__name__} {joblib.hash(content)}"
        return value if isinstance(value, _PLAIN | tuple) else registry.path_of(value)

    return map_leaves(describe, tree)


def _path_in_main(target: Any) -> str:
    """An object such as a controller has a name only as a variable, under which the run then stores it."""
    if not hasattr(target, "__qualname__"):
        return str(write_player(target))
    return registry.path_of(target)


@dataclass(frozen=True)
class Definitions:
    """All that a sweep's settings refer to. Pickle it together with them, so that both hold the same objects."""

    functions: list[Any]
    """The classes, functions and players among the settings, in their order."""
    named: dict[str, Any]
    """What the settings name as `__main__:name`."""
    env_ids: dict[str, EnvSpec]
    parts: registry.Catalog
    frames: list[bytes]
    modules: ModuleState
    script: Path | None

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        """Raises if something among the settings cannot be sent to another process."""
        leaves: list[Any] = []
        map_leaves(leaves.append, dict(settings))
        words = [leaf for leaf in leaves if isinstance(leaf, str)]
        env_ids = {word: gym.registry[word] for word in words if word in gym.registry}
        words += [spec.entry_point for spec in env_ids.values() if isinstance(spec.entry_point, str)]
        functions = [leaf for leaf in leaves if callable(leaf) or (not isinstance(leaf, str) and kind_of(leaf))]
        roots = [*functions, *(spec.entry_point for spec in env_ids.values())]
        main = vars(sys.modules["__main__"])
        named = {}
        for path in [*words, *map(_path_in_main, functions)]:
            name = path.removeprefix(_MAIN).partition(".")[0]
            if path.startswith(_MAIN) and name in main:
                named[name] = main[name]
            elif ":" in path and path.partition(":")[0] in sys.modules:
                roots.append(sys.modules[path.partition(":")[0]])
        definitions = cls(
            functions,
            named,
            env_ids,
            [entry for entry in registry.catalog() if entry[0] is not None],
            list(filter(None, map(frames.content_of, words))),
            ModuleState.of([*roots, *named.values()]),
            running_script(),
        )
        try:
            cloudpickle.dumps((definitions, settings))
        except (TypeError, pickle.PicklingError) as error:
            raise SettingsError(
                f"a sweep trains in other processes, and cannot send them its settings: {error}. If a class or a "
                "function uses a global such as a connection, let it make its own."
            ) from None
        return definitions

    def adopt(self) -> None:
        """Makes them known in this process, which must have been started for one run."""
        main = vars(sys.modules["__main__"])
        main.update(self.named)
        if self.script:
            # The run then records the script in which its classes are found later.
            main["__file__"] = str(self.script)
        for number, function in enumerate(self.functions):
            if "<" in getattr(function, "__qualname__", "") and not inspect.ismethod(function):
                # The notebook numbers its lambdas otherwise, and must not take one of its own for the run's.
                function.__qualname__ += f"<sweep {number}>"
            registry.write_function(function)
        gym.registry.update(self.env_ids)
        registry.adopt(self.parts)
        for content in self.frames:
            frames.keep(content)
        for module in {address[0] for address in self.modules.values}:
            # The run's workers get the variables of those modules that `__main__` refers to.
            with suppress(ImportError):
                main.setdefault(module, importlib.import_module(module))
        self.modules.apply_once()
