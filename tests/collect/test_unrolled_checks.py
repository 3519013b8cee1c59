"""The checks of observations, which an unroll does natively."""

import gymnasium as gym
import numpy as np
import pytest

import reinforge as rf
from tests.support import quick


class Spoiled(gym.ObservationWrapper):
    """The observation is not finite at one step."""

    def __init__(self, env, at, dtype):
        super().__init__(env)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (11,), dtype)
        self.at = at

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.clock = 0
        return super().reset(seed=seed, options=options)

    def step(self, action):
        assert np.isfinite(action).all()
        self.clock += 1
        return super().step(action)

    def observation(self, observation):
        seen = np.resize(observation, 11).astype(self.observation_space.dtype)
        if self.clock == self.at:
            seen[self.at % 11] = np.inf
        return seen


@pytest.mark.parametrize(("at", "dtype"), [(104, np.float32), (109, np.float64), (112, np.float32), (107, np.float16)])
def test_an_observation_that_is_not_finite_is_named_with_its_step_before_the_policy_acts_on_it(at, dtype):
    with pytest.raises(rf.EnvError, match=rf"step {at}\b.*observation\[{at % 11}\] is inf"):
        rf.train(quick(lambda: Spoiled(gym.make("Pendulum-v1"), at, dtype)))
