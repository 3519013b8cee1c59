"""Envs that presets need and Gymnasium does not register."""

from typing import Any

import gymnasium as gym


def cartpole_without_velocities(**arguments: Any) -> gym.Env[Any, Any]:
    """Only the cart's position and the pole's angle, so that balancing takes memory."""
    env = gym.make("CartPole-v1", disable_env_checker=True, **arguments)
    whole = env.observation_space
    assert isinstance(whole, gym.spaces.Box)
    return gym.wrappers.TransformObservation(
        env, lambda seen: seen[::2], gym.spaces.Box(whole.low[::2], whole.high[::2])
    )
