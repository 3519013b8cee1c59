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
from reinforge.core.parts import find_function, read_named, write_function, write_named
from reinforge.core.settings import suggestion
from reinforge.envs.constructor import ENV_INDEX, parameters_of
from reinforge.envs.multi.apis import game_class
from reinforge.envs.multi.wrappers import for_each_agent

_LIBRARIES = gym.wrappers, gym.wrappers.vector, pettingzoo_wrappers


def _names_in(library: Any) -> list[str]:
    return [name for name in library.__all__ if name[0].isupper()]


def _as_declared(parameter: inspect.Parameter | None, value: Any) -> Any:
    """Converts an argument to the type that the wrapper declares for it.

    YAML gives lists, and a float for 1e3, where a wrapper may insist on a tuple, an array or an int.
    """
    declared = set(re.findall(r"[a-z]+", str(parameter.annotation).lower())) if parameter else set()
    if isinstance(value, list) and "list" not in declared:
        return tuple(value) if "tuple" in declared else np.array(value) if "ndarray" in declared else value
    whole = isinstance(value, float) and value.is_integer()
    return int(value) if whole and declared - {"class", "none", "typing", "optional"} == {"int"} else value


@dataclass(frozen=True)
class Wrapper:
    """One entry of the `wrappers` setting: a callable that wraps an env, or its name, with keyword arguments.

    Unlike a `Part`, it keeps any callable as the object that it is, and its arguments as they were given.
    """

    name: str | Callable[..., Any]
    arguments: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, given: Any) -> "Wrapper":
        if isinstance(given, Wrapper):
            return given
        name, arguments = read_named(given)
        if not isinstance(name, str) and not callable(name):
            raise ValueError(f"should be a name, a class, or {{name: ..., argument: value}}, but is {given!r}")
        known = {it for library in _LIBRARIES for it in _names_in(library)}
        if isinstance(name, str) and ":" not in name and name not in known:
            hint = f"Did you mean '{':'.join(name.rsplit('.', 1))}'?" if "." in name else suggestion(name, known)
            raise ValueError(f"gymnasium.wrappers has no '{name}'. {hint} Your own is given as module:name.")
        return cls(name, arguments)

    def write(self) -> str | dict[str, Any]:
        return write_named(write_function(self.name), self.arguments)

    @property
    def label(self) -> str:
        return str(write_function(self.name)).rpartition(":")[2]

    def portable(self) -> "Wrapper":
        """Returns a copy that holds the callable itself, since another process may be unable to import its name."""
        return replace(self, name=find_function(self.name)) if ":" in str(self.name) else self

    def _find(self, env: Any) -> Callable[..., Any]:
        if not isinstance(self.name, str) or ":" in self.name:
            return find_function(self.name)
        preferred = gym.wrappers.vector if isinstance(env, VectorEnv) else gym.wrappers
        library = next(it for it in (preferred, *_LIBRARIES) if self.name in _names_in(it))
        found: Callable[..., Any] = getattr(library, self.name)
        return found

    def apply(self, env: Any, index: int) -> Any:
        try:
            factory = self._find(env)
            parameters = parameters_of(factory)[0]
            arguments = {ENV_INDEX: index} if ENV_INDEX in parameters else {}
            arguments |= {name: _as_declared(parameters.get(name), it) for name, it in self.arguments.items()}

            def wrap(inner: Any) -> Any:
                return factory(env=inner, **arguments) if "env" in parameters else factory(inner, **arguments)

            wrapped = self._wrap(factory, wrap, env)
        except ReinforgeError:
            raise
        except Exception as error:
            raise SettingsError(f"wrappers: {self.label} raised {type(error).__name__}: {error}") from error
        if not hasattr(wrapped, "step"):
            raise SettingsError(f"wrappers: {self.label} should return an env, but returned {wrapped!r:.80}")
        return wrapped

    def _wrap(self, factory: Any, wrap: Callable[[Any], Any], env: Any) -> Any:
        bases = gym.Wrapper, VectorWrapper, pettingzoo_wrappers.BaseParallelWrapper
        for_one, for_many, for_parallel = (inspect.isclass(factory) and issubclass(factory, it) for it in bases)
        if for_one and isinstance(env, VectorEnv):
            raise SettingsError(
                f"wrappers: {self.label} wraps a single env, but this is a vector env. "
                "Use one of gymnasium.wrappers.vector, or give a single env."
            )
        if for_many and not isinstance(env, VectorEnv):
            raise SettingsError(f"wrappers: {self.label} wraps a vector env, but this is a single env.")
        if for_parallel and isinstance(env, AECEnv):
            raise SettingsError(f"wrappers: {self.label} wraps a parallel env, but this one is turn-based.")
        return for_each_agent(env, factory, wrap) if for_one and game_class(env) else wrap(env)
