"""Advice, used in error messages, for envs of the `gym` package that preceded Gymnasium."""

import sys
from typing import Any

from reinforge.envs.constructor import parameters_of


def advice_for_env(env: Any) -> str | None:
    """Returns how to convert an env of the `gym` package, or None for any other env."""
    if not any(base.__module__.partition(".")[0] == "gym" for base in type(env).__mro__):
        return None
    inner = getattr(env, "unwrapped", env)
    takes = parameters_of(inner.reset)[0]
    # Only gym's last API, the same as Gymnasium's, has `seed` but no `return_info` in `reset`.
    version = 26 if "seed" in takes and "return_info" not in takes else 21
    advice = (
        "It is written for the old Gym API, in the `gym` package. Install shimmy, and put its converter first: "
        f"wrappers=[shimmy:GymV{version}CompatibilityV0]"
    )
    if version == 21 and not hasattr(inner, "seed"):
        return f"{advice}. That calls the env's method seed(self, seed), so add one, or install 'gym<0.26'."
    return advice


def advice_for_id(env_id: str) -> str | None:
    """Returns how to use an id that the `gym` package has registered, or None for any other id."""
    registry = getattr(getattr(sys.modules.get("gym"), "envs", None), "registry", ())
    if env_id not in getattr(registry, "env_specs", registry):
        return None
    return (
        f"The old `gym` package has it. Write a function that returns gym.make('{env_id}'), and give it as module:name."
    )
