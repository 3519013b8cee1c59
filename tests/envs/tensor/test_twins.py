"""The shipped tensor envs follow their Gymnasium twins, step by step."""

import gymnasium as gym
import numpy as np
import pytest
import torch

from reinforge.capture import Noise
from reinforge.presets import tensor_envs


def state_of(twin, name):
    values = torch.tensor(np.array(twin.unwrapped.state), dtype=torch.float32)[None]
    return {"angle": values[:, 0], "spin": values[:, 1]} if name == "Pendulum" else {"physics": values}


@pytest.mark.parametrize("name", ["CartPole", "Pendulum", "Acrobot"])
def test_each_step_matches_gymnasium(name):
    env, twin = getattr(tensor_envs, name)(), gym.make(f"{name}-v1")
    assert (env.observation_space, env.action_space) == (twin.observation_space, twin.action_space)
    assert env.max_steps == twin.spec.max_episode_steps
    observation, terminations = twin.reset(seed=0)[0], 0
    twin.action_space.seed(0)
    for _ in range(400):
        # Pushing along the swing takes the Acrobot to its goal, which random actions seldom reach.
        action = 2 * int(observation[5] > 0) if name == "Acrobot" else twin.action_space.sample()
        state, reward, terminated = env.transition(state_of(twin, name), torch.tensor(action)[None], Noise(0))
        observation, *expected, truncated, _ = twin.step(action)
        np.testing.assert_allclose(env.observe(state)[0], observation, atol=1e-4)
        assert [reward.item(), terminated.item()] == pytest.approx(expected, abs=1e-4)
        if terminated or truncated:
            observation, terminations = twin.reset()[0], terminations + bool(terminated)
    assert (terminations > 0) == (name != "Pendulum")


@pytest.mark.parametrize(
    ("name", "reach"), [("CartPole", [0.05] * 4), ("Pendulum", [np.pi, 1]), ("Acrobot", [0.1] * 4)]
)
def test_first_states_cover_the_same_range(name, reach):
    state = torch.column_stack(list(getattr(tensor_envs, name)().initial_state(2000, Noise(0)).values()))
    np.testing.assert_allclose([-state.amin(0), state.amax(0)], [reach] * 2, rtol=0.01)
