"""Finds the env that a name stands for."""

import difflib
import importlib
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from importlib import metadata
from types import ModuleType
from typing import Any

import gymnasium as gym
import pettingzoo
from gymnasium.envs.registration import find_highest_version, get_env_id, load_env_creator, parse_env_id
from pettingzoo.env_registry.exceptions import PettingZooRegistryError

from reinforge.core.errors import SettingsError
from reinforge.core.extras import need
from reinforge.core.registry import import_path
from reinforge.envs.constructor import Registered, parameters_of
from reinforge.envs.external import EXTERNAL
from reinforge.envs.gym.atari import is_atari, make_atari, register_games
from reinforge.envs.gym.envpool import PoolTask
from reinforge.envs.gym.old_gym import advice_for_id
from reinforge.envs.tensor.recognising import scenario_named

_BUILT_IN = {"prompts": "reinforge.language.envs.prompts:Prompts"}
# An env of these libraries is named `library:name`, and its class takes that name first.
_FAMILIES = {
    "open_spiel": "reinforge.envs.open_spiel:OpenSpielGame",
    "openenv": "reinforge.language.envs.suites:OpenEnv",
    "reasoning_gym": "reinforge.language.envs.suites:ReasoningGym",
    "textarena": "reinforge.language.envs.suites:TextArena",
}
_REGISTERS = re.compile(r"register_(\w+_)?env(ironment)?s")
_NOT_ENV_PACKAGES = {"reinforge", "gymnasium", "pettingzoo", "minari", "ale_py", "mpe2", "tests", "docs", "examples"}


def factory_for(name: str) -> Callable[..., Any]:
    """Returns an env's constructor, given its id, `module:callable`, or `module:id` if the module registers it."""
    module, _, env_id = name.rpartition(":")
    imported = None
    if name == EXTERNAL:
        raise SettingsError(
            "env: is external, so there is no env to make, and only training can use it. Give another env with the "
            "same spaces, or let your simulators play against `reinforge serve`."
        )
    if name in _BUILT_IN:
        return factory_for(_BUILT_IN[name])
    family, _, member = name.partition(":")
    if member and family in _FAMILIES:
        return Registered(partial(import_path(_FAMILIES[family]), member))
    if module == "vmas":
        scenario = scenario_named(env_id)
        if scenario:
            return scenario
    if module:
        if "<" in env_id:
            raise SettingsError(f"the run's env was {name}, which has no import path. Pass it again as env=...")
        if all(word.isidentifier() for word in env_id.split(".")):
            factory: Callable[..., Any] = import_path(name)
            return factory
        try:
            imported = importlib.import_module(module)
        except (ImportError, TypeError) as error:
            raise SettingsError(f"cannot import {module} for the env {name}: {error}") from error
    if imported and module == "envpool":
        if env_id not in imported.list_all_envs():
            raise _unknown(module, env_id, imported.list_all_envs())
        return PoolTask(env_id)
    if is_atari(name):
        register_games()
    found = _registered(name, env_id)
    if found is None:
        _call_registration(imported, env_id)
        found = _registered(name, env_id)
    if found is None:
        raise _unknown(module, env_id, [*gym.registry, *pettingzoo.aec_registry, *pettingzoo.parallel_registry])
    return found


def _registered(name: str, env_id: str) -> Registered | None:
    found = _gymnasium_id(env_id)
    if found:
        if is_atari(name):
            return Registered(partial(make_atari, found))
        # Every step is checked by the adapter, so Gymnasium's checker would only cost time.
        spec = gym.spec(found)
        make = partial(gym.make, spec, disable_env_checker=True)
        return _described(make, spec.entry_point, spec.kwargs, ("max_episode_steps", "disable_env_checker"))
    if env_id.startswith("mpe/"):
        need("mpe2", "games", f"the env {env_id}")
    # The parallel form is tried first because it is cheaper to step than the turn-based one.
    for form in ("parallel", "aec"):
        with suppress(PettingZooRegistryError, ValueError):
            game = pettingzoo.spec(form, env_id)
            return _described(partial(pettingzoo.make, form, game), game.entry_point, game.kwargs, ("max_cycles",))
    return None


def _described(make: Callable[..., Any], entry: Any, defaults: Mapping[str, Any], own: tuple[str, ...]) -> Registered:
    """Returns the registered env together with its constructor.

    The entry point is imported now, so that a user's module is among the modules that are shipped to a cluster.
    """
    try:
        return Registered(make, load_env_creator(entry) if isinstance(entry, str) else entry, defaults, own)
    except Exception:  # The error is reported later, when the env is made.
        return Registered(make)


def _gymnasium_id(env_id: str) -> str | None:
    if env_id in gym.registry:
        return env_id
    try:
        namespace, name, version = parse_env_id(env_id)
    except gym.error.Error:
        return None
    newest = find_highest_version(namespace, name)
    if version is None and newest is not None:
        return get_env_id(namespace, name, newest)
    return None


def _plugins() -> list[metadata.EntryPoint]:
    """Returns the entry points through which packages register env ids. Gymnasium called them before version 1.0."""
    return [*metadata.entry_points(group="gymnasium.envs"), *metadata.entry_points(group="gymnasium.envs.__root__")]


def _call_registration(module: ModuleType | None, env_id: str) -> None:
    """Calls a package's registration functions, for packages that do not register their ids on import."""
    package = module.__name__.partition(".")[0] if module else None
    functions = [
        plugin.load()
        for plugin in _plugins()
        if plugin.module.partition(".")[0] == package or env_id.startswith(f"{plugin.name}/")
    ]
    if module and not functions:
        functions = [value for name, value in vars(module).items() if _REGISTERS.fullmatch(name)]
    for function in filter(callable, functions):
        parameters, _ = parameters_of(function)
        if all(parameter.default is not parameter.empty for parameter in parameters.values()):
            function()


def _env_packages() -> list[str]:
    """Returns the installed packages that depend on Gymnasium, without importing any of them."""
    users = set()
    for distribution in metadata.distributions():
        required = [line for line in distribution.requires or () if "extra" not in line]
        if any(re.match(r"gymnasium\b", line, re.IGNORECASE) for line in required):
            users.add(distribution.name)
    found = {name for name, owners in metadata.packages_distributions().items() if users & set(owners)}
    found |= {plugin.module.partition(".")[0] for plugin in _plugins()}
    return sorted(name for name in found - _NOT_ENV_PACKAGES if name.isidentifier() and not name.startswith("_"))


def _unknown(module: str, env_id: str, known: list[str]) -> SettingsError:
    prefix = f"{module}:" if module else ""
    hints = [f"The nearest id is '{prefix}{nearest}'." for nearest in difflib.get_close_matches(env_id, known, n=1)]
    advice = advice_for_id(env_id)
    if advice:
        return SettingsError(f"env: Gymnasium has no env named '{env_id}'. {advice}")
    if module:
        return SettingsError(" ".join([f"env: {module} registers no env named '{env_id}'.", *hints]))
    packages = _env_packages()
    word = re.split(r"[-/_]", env_id.lower())[0]
    likely = next((package for package in packages if len(word) > 2 and word in package.lower()), "package")
    hints.append(f"If a package or your own module registers it, name that too, as in {likely}:{env_id}.")
    if packages and likely == "package":
        hints.append(f"Installed packages that may do so: {', '.join(packages)}.")
    return SettingsError(" ".join([f"env: there is no env named '{env_id}'.", *hints]))


def with_env_named(settings: Any) -> Any:
    """If the `env` among these settings is an object that can name itself, puts that and `env_args` in its place."""
    env = settings.get("env") if isinstance(settings, Mapping) else None
    # A subclass may hold more than its base class can describe.
    if "as_setting" not in vars(type(env)):
        return settings
    name, arguments = settings["env"].as_setting()
    return {**settings, "env": name, "env_args": arguments | dict(settings.get("env_args") or {})}
