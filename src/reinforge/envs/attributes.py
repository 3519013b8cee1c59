"""Sets attributes of an env, as a curriculum does."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from reinforge.core.errors import SettingsError
from reinforge.core.settings import suggestion
from reinforge.envs.layers import layers_of


def set_attributes(env: Any, attributes: Mapping[str, Any]) -> None:
    """Sets each attribute on the innermost layer of the env that has it, since wrappers may forward only reads."""
    layers = layers_of(env)
    for name, value in attributes.items():
        owner = next((layer for layer in reversed(layers) if hasattr(layer, name)), None)
        if owner is None:
            known = [key for key in vars(layers[-1]) if not key.startswith("_")]
            raise SettingsError(f"the env has no attribute '{name}'. {suggestion(name, known)}")
        # An env may change a list in place, which must reach neither the other envs nor the run's record of it.
        setattr(owner, name, deepcopy(value))
