"""Finds and applies the env wrappers that the `wrappers` setting names."""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper
from pettingzoo import AECEnv
from pettingzoo.utils import wrappers as pettingzoo_wrappers

from reinforge.core.errors import ReinforgeError, SettingsError
from reinforge.core.parts import read_named, write_named
from reinforge.core.registry import find_function, write_function
from reinforge.core.settings import suggestion
from reinforge.envs.constructor import ENV_INDEX, parameters_of
from reinforge.envs.multi.apis import game_class
from reinforge.envs.multi.wrappers import for_each_agent

_LIBRARIES = (gym.wrappers, gym.wrappers.vector, pettingzoo_wrappers)


def _names_in(library: Any) -> list[str]:
    return [name for name in library.__all__ if name[0].isupper()]


def _as_declared(parameter: inspect.Parameter | None, value: Any) -> Any:
    """Converts an argument to the type that the wrapper declares for it.

    YAML gives lists, and a float for 1e3, where a wrapper may insist on a tuple, an array or an int.
    """
    if parameter is None:
        return value
    declared = set(re.findall(r"[a-z]+", str(parameter.annotation).lower()))
    if isinstance(value, list) and "list" not in declared:
        if "tuple" in declared:
            return tuple(value)
        if "ndarray" in declared:
            return np.array(value)
    is_whole = isinstance(value, float) and value.is_integer()
    if is_whole and declared - {"class", "none", "typing", "optional"} == {"int"}:
        return int(value)
    return value


def _is_subclass(factory: Any, base: type) -> bool:
    return inspect.isclass(factory) and issubclass(factory, base)


@dataclass(frozen=True)
class Wrapper:
    """One entry of the `wrappers` setting: a callable that wraps an env, or its name, with keyword arguments.

    Unlike a `Part`, it keeps any callable as the object that it is, and its arguments as they were given.
    """

    name: str | Callable[..., Any]
    arguments: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, given: Any) -> "Wrapper":
        """Reads an entry of the setting: a name, a callable, or `{name: ..., argument: value}`."""
        if isinstance(given, Wrapper):
            return given
        name, arguments = read_named(given)
        if not isinstance(name, str) and not callable(name):
            raise ValueError(f"should be a name, a class, or {{name: ..., argument: value}}, but is {given!r}")
        known = {wrapper for library in _LIBRARIES for wrapper in _names_in(library)}
        if isinstance(name, str) and ":" not in name and name not in known:
            if "." in name:
                module, _, attribute = name.rpartition(".")
                hint = f"Did you mean '{module}:{attribute}'?"
            else:
                hint = suggestion(name, known)
            raise ValueError(f"gymnasium.wrappers has no '{name}'. {hint} Your own is given as module:name.")
        return cls(name, arguments)

    def write(self) -> str | dict[str, Any]:
        """Returns the entry as it is stored, with a callable as its path."""
        return write_named(write_function(self.name), self.arguments)

    @property
    def label(self) -> str:
        """The wrapper's name without its module, for messages."""
        return str(write_function(self.name)).rpartition(":")[2]

    def portable(self) -> "Wrapper":
        """Returns a copy that holds the callable itself, since another process may be unable to import its name."""
        if ":" in str(self.name):
            return replace(self, name=find_function(self.name))
        return self

    def _find(self, env: Any) -> Callable[..., Any]:
        if not isinstance(self.name, str) or ":" in self.name:
            return find_function(self.name)
        preferred = gym.wrappers.vector if isinstance(env, VectorEnv) else gym.wrappers
        library = next(library for library in (preferred, *_LIBRARIES) if self.name in _names_in(library))
        found: Callable[..., Any] = getattr(library, self.name)
        return found

    def apply(self, env: Any, index: int) -> Any:
        """Returns the wrapped env. A wrapper that takes `env_index` is given `index`."""
        try:
            factory = self._find(env)
            parameters, _ = parameters_of(factory)
            arguments = {ENV_INDEX: index} if ENV_INDEX in parameters else {}
            arguments |= {name: _as_declared(parameters.get(name), value) for name, value in self.arguments.items()}

            def wrap(inner: Any) -> Any:
                if "env" in parameters:
                    return factory(env=inner, **arguments)
                return factory(inner, **arguments)

            wrapped = self._wrap(factory, wrap, env)
        except ReinforgeError:
            raise
        except Exception as error:
            raise SettingsError(f"wrappers: {self.label} raised {type(error).__name__}: {error}") from error
        if not hasattr(wrapped, "step"):
            raise SettingsError(f"wrappers: {self.label} should return an env, but returned {wrapped!r:.80}")
        return wrapped

    def _wrap(self, factory: Any, wrap: Callable[[Any], Any], env: Any) -> Any:
        for_one = _is_subclass(factory, gym.Wrapper)
        for_many = _is_subclass(factory, VectorWrapper)
        for_parallel = _is_subclass(factory, pettingzoo_wrappers.BaseParallelWrapper)
        if for_one and isinstance(env, VectorEnv):
            raise SettingsError(
                f"wrappers: {self.label} wraps a single env, but this is a vector env. "
                "Use one of gymnasium.wrappers.vector, or give a single env."
            )
        if for_many and not isinstance(env, VectorEnv):
            raise SettingsError(f"wrappers: {self.label} wraps a vector env, but this is a single env.")
        if for_parallel and isinstance(env, AECEnv):
            raise SettingsError(f"wrappers: {self.label} wraps a parallel env, but this one is turn-based.")
        if for_one and game_class(env):
            return for_each_agent(env, factory, wrap)
        return wrap(env)
