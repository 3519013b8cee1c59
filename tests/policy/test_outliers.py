"""One absurd value must not spoil a running statistic, and real changes must still get in."""

import numpy as np
import pytest

import reinforge as rf
from reinforge.policy.normalization import ScaleReward
from reinforge.policy.statistics import ObservationStatistics
from tests.support import on_cue
from tests.toys import Cue


def deviation_of(values, batch):
    statistics = ObservationStatistics((1,), np.float32)
    for start in range(0, len(values), batch):
        statistics.update(values[start : start + batch, None])
    return statistics.deviation.item()


def noise():
    return np.random.default_rng(0).normal(size=4096)


@pytest.mark.parametrize("batch", [1, 4, 256, 4096])
@pytest.mark.parametrize("places", [0, 3, 1000, slice(100, 110), slice(7, None, 100)], ids=str)
@pytest.mark.parametrize("glitch", [99999, -3.4e38])
def test_a_glitch_is_left_out(batch, places, glitch):
    values = noise()
    values[places] = glitch
    assert deviation_of(values, batch) == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("batch", [4, 256])
def test_a_feature_that_grows_or_is_seldom_large_is_followed(batch):
    growing = noise() * np.repeat([1e-3, 1e3], 2048)
    seldom = np.where(np.arange(4096) % 50 == 49, 1e4 * noise(), 0)
    flag = (np.arange(4096) == 3000).astype(float)
    for values in (growing, seldom, flag):
        assert deviation_of(values, batch) == pytest.approx(values.std(), rel=0.1)


def unit_of(rewards):
    scale = ScaleReward({})
    for batch in rewards.reshape(-1, 2):
        scale.note_rewards(batch)
        scale.fit_returns(batch)
    return scale.reward_unit


@pytest.mark.parametrize("place", [0, 1000])
def test_one_absurd_reward_is_left_out_of_the_scale(place):
    rewards = noise()
    rewards[place] = 1e9
    assert unit_of(rewards) == pytest.approx(1, abs=0.03)


def test_a_jackpot_that_comes_again_and_again_is_real():
    rewards = noise()
    rewards[99::100] = 1e5
    assert unit_of(rewards) == pytest.approx(rewards.std(), rel=0.05)


class Glitching(Cue):
    def __init__(self, env_index, observation=None, reward=None):
        self.steps, self.glitches = 0, (observation, reward) if env_index == 0 else (None, None)

    def step(self, action):
        self.steps += 1
        result = super().step(action)
        if self.steps != 5:
            return result
        observation, reward = self.glitches
        return self.show(observation) if observation else result[0], reward or result[1], *result[2:]


@pytest.mark.slow
@pytest.mark.parametrize("glitch", [{"observation": 99999}, {"observation": 3.4e38}, {"reward": 1e9}], ids=str)
def test_the_cue_task_is_learned_after_a_glitch(glitch):
    assert rf.train(on_cue(Glitching, env_args=glitch)).evaluate().mean_return == 10
