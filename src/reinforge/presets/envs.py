"""Envs that presets need and Gymnasium does not register."""

import math
from typing import Any

import gymnasium as gym
import numpy as np

from reinforge.spaces.leaves import Array


def cartpole_without_velocities(**arguments: Any) -> gym.Env[Any, Any]:
    """Only the cart's position and the pole's angle, so that balancing takes memory."""
    env = gym.make("CartPole-v1", disable_env_checker=True, **arguments)
    whole = env.observation_space
    assert isinstance(whole, gym.spaces.Box)
    return gym.wrappers.TransformObservation(
        env, lambda seen: seen[::2], gym.spaces.Box(whole.low[::2], whole.high[::2])
    )


class FlipBits(gym.Env[Any, Any]):
    """Each action flips one bit, and a step costs 1 until the bits equal a random goal (Andrychowicz et al. 2017)."""

    def __init__(self, bits: int = 10) -> None:
        names = "observation", "achieved_goal", "desired_goal"
        self.observation_space = gym.spaces.Dict({name: gym.spaces.MultiBinary(bits) for name in names})
        self.action_space = gym.spaces.Discrete(bits)
        self._count = bits

    def _observe(self) -> dict[str, Array]:
        return {"observation": self._bits.copy(), "achieved_goal": self._bits.copy(), "desired_goal": self._goal.copy()}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict[str, Array], dict[str, Any]]:
        super().reset(seed=seed)
        self._bits = self._goal = self.np_random.integers(2, size=self._count, dtype=np.int8)
        while np.array_equal(self._bits, self._goal):
            self._bits = self.np_random.integers(2, size=self._count, dtype=np.int8)
        self._steps = 0
        return self._observe(), {}

    def step(self, action: int) -> tuple[dict[str, Array], float, bool, bool, dict[str, Any]]:
        self._bits[action] ^= 1
        self._steps += 1
        reached = bool(self.compute_terminated(self._bits, self._goal, {}))
        return self._observe(), reached - 1.0, reached, self._steps >= self._count, {"is_success": reached}

    def compute_terminated(self, achieved_goal: Array, desired_goal: Array, info: Any) -> Any:
        return (achieved_goal == desired_goal).all(-1)

    def compute_reward(self, achieved_goal: Array, desired_goal: Array, info: Any) -> Any:
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0


class Tour(gym.Env[Any, Any]):
    """Visits random cities in the unit square and returns to the first. The return is minus the tour's length."""

    def __init__(self, cities: int = 20) -> None:
        # Each city that is left shows its offset and distance from here, and then those from the first city.
        self.observation_space = gym.spaces.Sequence(gym.spaces.Box(-2, 2, (6,)), stack=True)
        self.action_space = gym.spaces.Discrete(cities - 1)
        self._count = cities

    def _observe(self) -> Array:
        offsets = self._left[:, None] - np.stack([self._here, self._home])
        return np.concatenate([offsets, np.linalg.norm(offsets, axis=2, keepdims=True)], 2).reshape(-1, 6)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        cities = self.np_random.random((self._count, 2), np.float32)
        self._home = cities[0]
        self._here = cities[0]
        self._left = cities[1:]
        return self._observe(), {}

    def step(self, action: int) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        start = self._here
        self._here = self._left[action]
        self._left = np.delete(self._left, action, 0)
        is_last = not len(self._left)
        length = math.dist(start, self._here)
        if is_last:
            length += math.dist(self._here, self._home)
        return self._observe(), -length, is_last, False, {}


def swing(observation: Array) -> list[float]:
    """Drives the mountain car up its hill, by pushing the way that it already moves."""
    return [1.0 if observation[1] >= 0 else -1.0]
