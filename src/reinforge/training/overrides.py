"""Changes some of an experiment's settings from Python, and keeps the others."""

import logging
from collections.abc import Mapping
from typing import Any

from reinforge.algorithms.common.base import Algorithm, algorithm_class
from reinforge.core.parts import Part
from reinforge.core.settings import InvalidSettings, Settings
from reinforge.language.envs.prompts import with_prompts_named
from reinforge.multiagent.policy_map import PolicySettings
from reinforge.training.experiment import Experiment

logger = logging.getLogger("reinforge")


def overridden(experiment: Experiment, changes: Mapping[str, Any]) -> Experiment:
    """A dict changes only the settings that it names. Any other value replaces the whole group."""
    return Experiment(**_merged(_given(experiment), changes, ()))


def _given(settings: Settings) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in settings.model_fields_set}


def _merged(old: Mapping[str, Any], new: Mapping[str, Any], path: tuple[str, ...]) -> dict[str, Any]:
    new = with_prompts_named(new)
    merged = {**old, **{name: _changed(old.get(name), value, (*path, name)) for name, value in new.items()}}
    if isinstance(arguments := new.get("env_args"), Mapping):
        # An argument's value belongs to the env, so it is never merged. A different env inherits no argument.
        inherits = arguments and new.get("env", old.get("env")) == old.get("env")
        merged["env_args"] = {**old.get("env_args", {}), **arguments} if inherits else arguments
    return merged


def _changed(old: Any, new: Any, path: tuple[str, ...]) -> Any:
    if not isinstance(new, Mapping) or path[-1] == "env_args" or _is_another(old, new):
        return new
    if isinstance(old, Part):
        return _merged({"name": old.name, **old.settings}, new, path)
    if isinstance(old, Settings):
        return _changed_group(old, new, path)
    return _merged(old, new, path) if isinstance(old, Mapping) and new else new


def _is_another(old: Any, new: Mapping[str, Any]) -> bool:
    """Whether `new` describes another algorithm, part or kind of player, for which the old settings were not meant."""
    if isinstance(old, PolicySettings):
        return not old.learns
    if "name" not in new:
        return False
    if isinstance(old, Algorithm):
        return algorithm_class(new["name"]) is not type(old)
    return bool(new["name"] != getattr(old, "name", new["name"]))


def _changed_group(old: Settings, new: Mapping[str, Any], path: tuple[str, ...]) -> Settings:
    settings = _merged(_given(old), new, path)
    if isinstance(old, Algorithm):
        settings.pop("name", None)
    while True:
        try:
            return type(old)(**{str(name): value for name, value in settings.items()})
        except InvalidSettings as error:
            # A change can switch off what other settings are about, as `memory: None` does for `window`.
            inherited = settings.keys() - new.keys()
            if not all(at and at[0] in inherited for at, _ in error.problems):
                raise error.under(*path) from None
            for (name, *_), reason in error.problems:
                logger.warning(f"{'.'.join(path)}.{name} is left out, as it {reason}.")
                settings.pop(str(name), None)
