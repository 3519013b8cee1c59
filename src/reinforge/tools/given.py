"""Reads the arguments of the functions that take an experiment as `train` does."""

from collections.abc import Mapping
from typing import Any

from reinforge.core.errors import SettingsError
from reinforge.training.experiment import Experiment
from reinforge.training.overrides import overridden


def given_settings(env: Any, algorithm: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings that the arguments give. `env` may be an `Experiment`, which the others then change."""
    if isinstance(env, Mapping):
        raise SettingsError("env: should be an id or a callable. To pass a dict of settings, write **settings")
    if algorithm is not None:
        settings = {**settings, "algorithm": algorithm}
    if isinstance(env, Experiment):
        return overridden(env, settings).given
    if env is None:
        return dict(settings)
    return {"env": env, **settings}
