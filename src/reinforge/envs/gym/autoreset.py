"""When a Gymnasium vector env resets its envs, and where their final observations then are."""

import copy
from typing import Any

import gymnasium as gym
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from reinforge.envs.gym.envpool import is_pool
from reinforge.spaces import SpaceViolation

Vector = VectorEnv[Any, Any, Any]

DECLARE_MODE = (
    "Set metadata['autoreset_mode'] to 'SameStep' if the step that ends an episode returns the next one's first "
    "observation, or to 'NextStep' if the following step does"
)


def outermost(env: Vector, attribute: str) -> Any:
    """Returns the attribute of the outermost wrapper that has it, or None."""
    layer: Any = env
    while layer is not None and getattr(layer, attribute, None) is None:
        layer = getattr(layer, "env", None)
    return getattr(layer, attribute, None)


def declared_mode(env: Vector) -> AutoresetMode | None:
    """Returns the autoreset mode that the env or one of its wrappers declares, if any does."""
    # The attribute is preferred because all instances of a class share one metadata dict and overwrite its entry.
    declared = outermost(env, "autoreset_mode") or (getattr(env, "metadata", None) or {}).get("autoreset_mode")
    return AutoresetMode(declared) if declared else None


def final_observations(info: Any) -> Any:
    """Returns the final observations from the info of a same-step env. The longer key is from before Gymnasium 1.0."""
    for key in ("final_obs", "final_observation"):
        if info and key in info:
            return info[key]
    return None


def undeclared_mode(env: Vector, info: Any) -> AutoresetMode:
    """Returns the autoreset mode of an env that declares none, from the info of a step that ended an episode."""
    if final_observations(info) is not None:
        return AutoresetMode.SAME_STEP
    if is_pool(env.unwrapped):
        return AutoresetMode.NEXT_STEP
    raise SpaceViolation(f"it does not declare when it resets, and a wrong guess would lose steps. {DECLARE_MODE}")


class _Copying(gym.ObservationWrapper[Any, Any, Any]):
    def observation(self, observation: Any) -> Any:
        return copy.deepcopy(observation)


def keep_final_observations(env: Vector) -> None:
    """Gymnasium hands a final observation on without a copy, so an env that reuses its array would overwrite it."""
    inner = env.unwrapped
    if isinstance(inner, SyncVectorEnv) and declared_mode(env) is AutoresetMode.SAME_STEP:
        inner.envs = [_Copying(member) for member in inner.envs]
