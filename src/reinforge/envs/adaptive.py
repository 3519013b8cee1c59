"""Finds wrappers that adapt to the values they have seen, as one does that standardises by running statistics."""

import copy
import pickle
import re
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
from gymnasium import spaces

from reinforge.core.python_state import own_attributes
from reinforge.envs import lasting
from reinforge.envs.isolation import is_self_contained
from reinforge.envs.layers import all_layers, layers_of
from reinforge.envs.randomness import OwnRandomness

_STATISTICS = (r"mean|^_?mu$", r"var|std|^_?m2$", r"count|^_?n$")
_STEPS = 3


def _sample(space: spaces.Space[Any], size: float) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _sample(child, size) for key, child in space.items()}
    if isinstance(space, spaces.Box):
        return (size * space.sample().clip(-1, 1).astype(float)).clip(space.low, space.high).astype(space.dtype)
    return space.sample()


class _StandIn(gym.Env[Any, Any]):
    """Has another env's spaces, and gives random observations of a chosen size."""

    size = 1.0

    def __init__(self, env: Any) -> None:
        self.observation_space = copy.deepcopy(env.observation_space)
        self.action_space = copy.deepcopy(env.action_space)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self.observation_space.seed(0)
        return _sample(self.observation_space, self.size), {}

    def step(self, action: Any) -> Any:
        return _sample(self.observation_space, self.size), 1.0, False, False, {}


def _after_an_episode(wrapper: Any, size: float) -> tuple[bytes, bool]:
    """Tries a copy of the wrapper on a stand-in, first with observations of this size and then with ordinary ones.

    It returns the observations of that second episode, and whether any attribute has changed.
    """
    stand_in = _StandIn(wrapper.env)
    twin = copy.deepcopy(wrapper, {id(wrapper.env): stand_in})
    before = lasting.plain_state(twin)
    actions = copy.deepcopy(twin.action_space)
    for episode_size in (size, 1.0):
        stand_in.size = episode_size
        randomness = OwnRandomness(twin, 0)
        actions.seed(0)
        seen = [copy.deepcopy(randomness.call(twin.reset, seed=0)[0])]
        seen += [copy.deepcopy(randomness.call(twin.step, actions.sample())[0]) for _ in range(_STEPS)]
    after = lasting.plain_state(twin)
    return pickle.dumps(seen), any(after.get(path) != text for path, text in before.items())


def _has_names_of_statistics(wrapper: Any) -> bool:
    own = vars(wrapper)
    helpers = [value for name, value in own.items() if name not in ("env", "aec_env")]
    for holder in (wrapper, *helpers):
        names = [str(name).lower() for name in own_attributes(holder)]
        if all(any(re.search(pattern, name) for name in names) for pattern in _STATISTICS):
            return True
    return False


def _adapts(wrapper: Any) -> bool:
    is_gymnasiums = type(wrapper).__module__.startswith("gymnasium.")
    if is_gymnasiums or not isinstance(wrapper, gym.Wrapper):
        return bool(vars(wrapper).get("_update_running_mean", True)) and _has_names_of_statistics(wrapper)
    # Any other wrapper might write a file or call a server, which a trial must not make it do.
    if not (isinstance(wrapper, gym.ObservationWrapper) or is_self_contained(type(wrapper))):
        return _has_names_of_statistics(wrapper)
    try:
        usual, has_changed = _after_an_episode(wrapper, 1)
        again, _ = _after_an_episode(wrapper, 1)
        after_large, _ = _after_an_episode(wrapper, 1e4)
    except Exception:  # The wrapper needs more of its env than the spaces.
        return _has_names_of_statistics(wrapper)
    depends_on_earlier = usual == again and usual != after_large
    return depends_on_earlier or (has_changed and _has_names_of_statistics(wrapper))


def adaptive_wrappers(env: Any) -> Iterator[str]:
    """Yields the names of the wrappers whose output depends on the values of earlier episodes."""
    for layer in all_layers(env):
        if len(layers_of(layer)) > 1 and _adapts(layer):
            yield type(layer).__name__
    inner = layers_of(env)[-1]
    if isinstance(inner, gym.vector.AsyncVectorEnv):
        for name, wrapper in (("obs_rms", "NormalizeObservation"), ("return_rms", "NormalizeReward")):
            if any(inner.call("has_wrapper_attr", name)) and any(inner.call("update_running_mean")):
                yield wrapper
