import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import reinforge as rf
from reinforge.policy.normalization import ScaleReward
from reinforge.policy.statistics import RunningMeanStd, ScaleFreeMeanStd
from reinforge.storage.migrations import upgraded
from tests.support import quick, watch_tables
from tests.toys import Counter

SEEN = []


class Spy(nn.Module):
    def forward(self, observation):
        SEEN.extend(observation.flatten().tolist())
        return observation


def always_14():
    return gym.wrappers.TransformObservation(Counter(), lambda it: np.full(1, 14, np.float32), spaces.Box(0, 99, (1,)))


def test_the_network_sees_the_same_standardised_input_everywhere():
    experiment = quick(always_14, network={"encoder": Spy}, engine="eager", steps=32, evaluation={"episodes": 1})
    with rf.Trainer(experiment) as trainer:
        moments = trainer.policies["default"].connectors.connectors[0].moments[0]
        moments.count.fill_(1e12), moments.mean.fill_(10), moments.variance.fill_(4)
        SEEN.clear()
        trainer.iterate()
    assert pytest.approx([2] * len(SEEN)) == SEEN
    assert moments.count == 1e12 + 32

    for checkpoint in ("latest", "best"):
        policy = rf.load(trainer.run_dir, checkpoint=checkpoint, trust_code=True)
        SEEN.clear()
        policy.actor().act([14])
        assert pytest.approx([2]) == SEEN
        assert policy.connectors.connectors[0].moments[0].count == 1e12 + 32


def test_moments_of_several_batches_are_those_of_their_union():
    moments = RunningMeanStd((1,))
    moments.update(np.array([[0], [2]]))
    moments.update(np.array([[4], [6]]))
    assert (moments.count, moments.mean, moments.variance) == (4, 3, 5)


def test_rewards_are_scaled_by_the_spread_of_returns_and_stored_raw():
    scale = ScaleReward({})
    scale.fit_returns(np.array([-2.0, 2.0]))
    assert scale.shape_reward(np.array([1.0, 1000.0])) == pytest.approx([0.5, 10])
    with rf.Trainer(quick(Counter)) as trainer:
        tables = watch_tables(trainer)
        assert trainer.iterate()["episode_return"] == 3
    assert set(tables[0]["reward"]) == {0, 1}


def test_internal_zero_is_the_middle_of_the_bounds():
    env = Counter(action_space=spaces.Box(10, 20, (1,)))
    with rf.Trainer(quick(lambda: env, {"learning_rate": 0}, num_envs=1)) as trainer:
        head = trainer.policies["default"].head
        with torch.no_grad():
            head.output.weight.zero_(), head.distributions[0].log_std.fill_(-20)
        trainer.iterate()
    assert np.ravel(env.received).tolist() == [15] * 16
    assert rf.load(trainer.run_dir).actor().act([3]).tolist() == [15]


def test_features_of_any_size_are_standardised_but_rounding_errors_are_not():
    signs = np.array([-1, 1] * 50)
    columns = [1e-9 * signs, 1 + 6e-8 * (signs + 1), 1e6 + 0.0625 * (signs + 1), 1e-17 * signs, 10 + 2 * signs]
    values = np.stack(columns, 1).astype(np.float32)
    moments = ScaleFreeMeanStd((5,), np.float32)
    moments.update(values)
    assert moments.standardize(torch.from_numpy(values[1])).tolist() == pytest.approx([0.5**0.5, 0, 0, 0, 1], abs=1e-3)


def test_statistics_that_were_stored_with_one_epsilon_keep_it():
    old, moments = RunningMeanStd((1,)), ScaleFreeMeanStd((1,))
    old.update(np.array([[-1e-9], [1e-9]]))
    prefix = "connectors.connectors.0.returns."
    stored = {"default": {"weights": old.state_dict(prefix=prefix), "critic": {}}}
    weights = upgraded(1, "policies", lambda _: stored)["default"]["weights"]
    moments.load_state_dict({name: weights[prefix + name] for name in moments.state_dict()})
    moments.update(np.array([[-1e-9], [1e-9]]))
    assert moments.standardize(torch.tensor([1e-9])).item() == pytest.approx(1e-5)
