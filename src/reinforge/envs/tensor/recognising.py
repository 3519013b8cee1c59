"""Recognises the kinds of envs on tensors. Workers start without PyTorch, so this module does not import it."""

import sys
from dataclasses import dataclass
from typing import Any

from gymnasium.vector import VectorEnv

from reinforge.core.errors import SettingsError
from reinforge.core.registry import import_path
from reinforge.core.settings import suggestion


def is_tensor_env(env: Any) -> bool:
    """Returns whether this is a `TensorEnv`, or a subclass of it."""
    # If nobody has imported the class, no env can derive from it.
    module = sys.modules.get("reinforge.envs.tensor.env")
    return module is not None and issubclass(env if isinstance(env, type) else type(env), module.TensorEnv)


def is_rsl_rl(env: Any) -> bool:
    """Returns whether the env has the interface of rsl_rl's `VecEnv`."""
    return all(hasattr(env, name) for name in ("num_envs", "num_actions", "get_observations"))


def is_stateful(env: Any) -> bool:
    """Returns whether the env has the interface of rsl_rl's `VecEnv`, or of Isaac Lab's envs, which set this flag."""
    is_flagged = getattr(getattr(env, "unwrapped", env), "is_vector_env", False) is True
    return not isinstance(env, VectorEnv) and (is_rsl_rl(env) or is_flagged)


def is_vmas(env: Any) -> bool:
    return all(hasattr(env, name) for name in ("num_envs", "scenario", "reset_at"))


@dataclass(frozen=True)
class Scenario:
    """The constructor of the env `vmas:SCENARIO`. It takes its size from the run's `num_envs`."""

    name: str
    takes_num_envs = True
    draws_for_whole_batch = True

    def __call__(self, **arguments: Any) -> Any:
        if "render_mode" in arguments:
            raise SettingsError("env: pictures of VMAS are not supported. Call its `render` with `policy.actor()`.")
        return import_path("vmas:make_env")(self.name, **arguments)


def scenario_named(name: str) -> Scenario | None:
    """Returns the VMAS scenario of this name, or None for the package's own function `make_env`."""
    if name == "make_env":
        return None
    known = []
    for group in ("scenarios", "mpe_scenarios", "debug_scenarios"):
        known += import_path(f"vmas:{group}")
    if name not in known:
        raise SettingsError(f"env: VMAS has no scenario '{name}'. {suggestion(name, known)}")
    return Scenario(name)
