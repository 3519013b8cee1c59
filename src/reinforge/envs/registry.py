"""Finds the env that a name stands for."""

import importlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import gymnasium as gym
import pettingzoo
from gymnasium.envs.registration import EnvSpec, find_highest_version, get_env_id, parse_env_id
from pettingzoo.env_registry.exceptions import PettingZooRegistryError

from reinforge.envs.atari import is_atari, make_atari, register_games
from reinforge.errors import SettingsError
from reinforge.extras import need
from reinforge.parts import import_path
from reinforge.settings import suggestion


def factory_for(name: str) -> Callable[..., Any]:
    """Takes an id, `module:callable`, or `module:id` for an id that importing the module registers."""
    module, _, env_id = name.rpartition(":")
    if module:
        if "<" in env_id:
            raise SettingsError(f"the run's env was {name}, which has no import path. Pass it again as env=...")
        if all(word.isidentifier() for word in env_id.split(".")):
            factory: Callable[..., Any] = import_path(name)
            return factory
        try:
            importlib.import_module(module)
        except (ImportError, TypeError) as error:
            raise SettingsError(f"cannot import {module} for the env {name}: {error}") from error
    if is_atari(name):
        register_games()
    if found := _gymnasium_id(env_id):
        if is_atari(name):
            return partial(make_atari, found)
        # Every step is checked by the adapter, so Gymnasium's checker would only cost time.
        return partial(gym.make, _imported(gym.spec(found)), disable_env_checker=True)
    if env_id.startswith("mpe/"):
        need("mpe2", "games", f"the env {env_id}")
    # Where both forms exist, all agents moving at once is the cheaper to step.
    for form in ("parallel", "aec"):
        with suppress(PettingZooRegistryError, ValueError):
            return partial(pettingzoo.make, form, pettingzoo.spec(form, env_id))
    hint = suggestion(env_id, [*gym.registry, *pettingzoo.aec_registry, *pettingzoo.parallel_registry])
    hint = hint if hint.startswith("Did") else "Give a registered id, or your own env as module:callable."
    raise SettingsError(f"env: there is no env named '{env_id}'. {hint}")


def _gymnasium_id(env_id: str) -> str | None:
    if env_id in gym.registry:
        return env_id
    try:
        namespace, name, version = parse_env_id(env_id)
    except gym.error.Error:
        return None
    newest = find_highest_version(namespace, name)
    return get_env_id(namespace, name, newest) if version is None and newest is not None else None


def _imported(spec: EnvSpec) -> EnvSpec:
    """Imports a user's entry point now, so that its module is among those that are shipped to a cluster."""
    if isinstance(spec.entry_point, str) and not spec.entry_point.startswith("gymnasium."):
        with suppress(ImportError):  # Making the env reports it.
            importlib.import_module(spec.entry_point.partition(":")[0])
    return spec
