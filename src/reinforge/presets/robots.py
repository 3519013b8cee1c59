"""MuJoCo's robots with a speed limit or with poor sensors."""

from typing import Any

import gymnasium as gym
import numpy as np

from reinforge.spaces.leaves import Array


class SpeedLimit(gym.Wrapper[Any, Any, Any, Any]):
    """Each step above the forward speed `limit` costs 1, as in Safety-Gymnasium's velocity tasks (Ji et al. 2023)."""

    def __init__(self, env: gym.Env[Any, Any], limit: float) -> None:
        super().__init__(env)
        self._limit = limit

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated, truncated, {"cost": float(info["x_velocity"] > self._limit)}


class PositionSensors(gym.ObservationWrapper[Any, Any, Any]):
    """Gives the first `count` numbers, with noise, as `sensors`. The whole observation is `state`."""

    def __init__(self, env: gym.Env[Any, Any], count: int, noise: float) -> None:
        super().__init__(env)
        self._count = count
        self._noise = noise
        sensors = gym.spaces.Box(-np.inf, np.inf, (count,), np.float64)
        self.observation_space = gym.spaces.Dict(sensors=sensors, state=env.observation_space)

    def observation(self, observation: Array) -> dict[str, Array]:
        sensors = observation[: self._count] + self.np_random.normal(0, self._noise, self._count)
        return {"sensors": sensors, "state": observation}
