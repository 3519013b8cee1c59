"""Calls an env's constructor with `env_args`, and distinguishes wrong arguments from a bug in the constructor."""

import copy
import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
from pettingzoo.env_registry.exceptions import FailedToImport

from reinforge.core.errors import EnvError, ReinforgeError, SettingsError
from reinforge.core.settings import suggestion

ENV_INDEX = "env_index"
_CONFIG_NAMES = ("config", "env_config")
_WRONG_KEYWORD = re.compile(r"(?:unexpected keyword argument|multiple values for (?:keyword )?argument) '(\w+)'")
_MISSING = re.compile(r"missing \d+ required [\w-]+ arguments?: '(\w+)'")


@dataclass(frozen=True)
class Registered:
    """An env that is registered under an id. `make` applies what the registry declares, such as a time limit."""

    make: Callable[..., Any]
    constructor: Callable[..., Any] | None = None
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """The constructor's arguments as they were registered."""
    options: tuple[str, ...] = ()
    """The arguments that `make` uses itself and does not pass to the constructor."""

    def __call__(self, **arguments: Any) -> Any:
        return self.make(**arguments)


class ConfigWithIndex(dict[str, Any]):
    """The config dict that envs written for RLlib take. They use its two indices to tell their copies apart."""

    worker_index = 0
    vector_index = 0


def parameters_of(function: Callable[..., Any] | None) -> tuple[dict[str, inspect.Parameter], bool]:
    """Returns the parameters that can be passed by name, and whether the function also takes `**kwargs`."""
    try:
        found = inspect.signature(function).parameters.values()  # type: ignore[arg-type]
    except (TypeError, ValueError):  # Compiled code may have no signature.
        return {}, True
    by_name = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    named = {parameter.name: parameter for parameter in found if parameter.kind in by_name}
    return named, any(parameter.kind is parameter.VAR_KEYWORD for parameter in found)


class Constructor:
    """An env's constructor, which is called with the user's arguments and reports its failures as clear errors."""

    def __init__(self, factory: Callable[..., Any], label: str) -> None:
        if not isinstance(factory, Registered):
            factory = Registered(factory, factory)
        self._factory = factory
        self._label = label
        self._named, self._takes_any = parameters_of(self._factory.constructor)
        own = [name for name in self._named if name not in (ENV_INDEX, "render_mode")]
        takes_config = len(own) == 1 and own[0] in _CONFIG_NAMES and not self._takes_any
        self._config = own[0] if takes_config else None

    def takes(self, name: str) -> bool:
        """Returns whether an argument of this name reaches the env: by name, in `**kwargs` or in its config dict."""
        return self._takes_any or self._config is not None or self._names(name)

    def _names(self, name: str) -> bool:
        return name in self._named or name in self._factory.options

    def _with_config(self, name: str, arguments: dict[str, Any], index: int) -> dict[str, Any]:
        """Moves the arguments that the constructor does not name into its config dict."""
        loose = {key: value for key, value in arguments.items() if not self._names(key)}
        given = arguments.get(name, self._factory.defaults.get(name))
        lacking = self._named[name].default is inspect.Parameter.empty and given is None
        # If the user gave the whole config dict, it stays a plain dict, since some config libraries reject subclasses.
        if not isinstance(given, dict | None) or not (loose or lacking):
            return arguments
        config = ConfigWithIndex((given or {}) | loose)
        config.worker_index = index
        return {key: value for key, value in arguments.items() if key not in loose} | {name: config}

    def _misfit(self, given: Mapping[str, Any], error: Exception) -> str | None:
        """Returns what is wrong with the arguments, or None if they did not cause the error.

        This runs only after a failure, since a decorator may add or remove arguments that the signature does not show.
        """
        # The message is searched because a constructor with **kwargs passes a wrong argument on to another function.
        wrong = _WRONG_KEYWORD.search(str(error))
        if wrong and wrong[1] in given:
            name = wrong[1]
            if name == "render_mode":
                return "it takes no render_mode, so it draws no pictures."
            hint = ""
            if not self.takes(name):
                hint = suggestion(name, [*self._named, *self._factory.options])
            return f"it takes no argument '{name}'. {hint}".rstrip()
        missing = _MISSING.search(str(error))
        if missing and missing[1] in self._named and missing[1] not in given:
            return f"it requires the argument '{missing[1]}'."
        return None

    def __call__(self, arguments: Mapping[str, Any], index: int) -> Any:
        """Makes the env with this index."""
        given: dict[str, Any] = {ENV_INDEX: index} if ENV_INDEX in self._named else {}
        # Each env gets its own copy of the arguments, as it would in a worker process. It then cannot change another
        # env's data or the run's stored config.
        given |= copy.deepcopy(dict(arguments))
        if self._config:
            given = self._with_config(self._config, given, index)
        try:
            return self._factory(**given)
        except ReinforgeError:
            raise
        except (gym.error.DependencyNotInstalled, FailedToImport, ImportError) as error:
            raise SettingsError(f"env: {self._label} needs a package that is missing: {error}") from None
        except Exception as error:
            problem = self._misfit(given, error)
            if problem:
                raise SettingsError(f"env_args do not fit {self._label}: {problem}") from None
            raise EnvError(f"making {self._label} raised {type(error).__name__}: {error}") from error
