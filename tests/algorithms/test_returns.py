import numpy as np
import pytest
import torch

from reinforge.algorithms.common.returns import generalized_advantages, v_trace
from reinforge.capture.named import masked_mean
from tests.support import table_of


def advantages(stream, reward, terminated, value, gae_lambda):
    reward, value = np.array(reward, np.float32), np.array(value, np.float32)
    return generalized_advantages(table_of(stream)["next"], reward, np.array(terminated, bool), value, 0.9, gae_lambda)


@pytest.mark.parametrize(("gae_lambda", "targets"), [(0.0, [0.45, 1]), (1.0, [0.9, 1]), (0.5, [0.675, 1])])
def test_lambda_blends_the_critic_with_rewards(gae_lambda, targets):
    value = np.array([0.3, 0.5, 77])
    found = advantages([0, 0, 0], [0, 0, 1], [0, 0, 1], value, gae_lambda) + value
    assert found[:2] == pytest.approx(targets)


@pytest.mark.parametrize(("terminated", "target"), [(False, 10), (True, 1)])
def test_only_termination_switches_off_the_bootstrap(terminated, target):
    assert advantages([0, 0, 1], [0, 1, 0], [0, terminated, 0], [5, 10, 100], 0.95)[0] + 5 == pytest.approx(target)


def test_the_next_episode_does_not_leak_into_a_truncated_one():
    assert advantages([0, 0, 1, 1], [0, 1, 0, 1000], [0, 0, 0, 1], [0, 10, 0, 0], 1.0)[0] == pytest.approx(10)


def test_padding_does_not_count():
    values = torch.tensor([1.0, 2, 3, 999, float("nan")])
    assert masked_mean(values, torch.tensor([True, True, True, False, False])) == 2


def test_v_trace_weighs_each_error_and_cuts_the_trace():
    # Errors: 1 + 0.5 * 4 - 2 = 1, then 3 - 4 = -1 at a termination.
    successor, reward, terminated = np.array([1, 2, -1]), np.float32([0, 1, 3]), np.array([False, False, True])
    rho, trace = np.float32([1, 0.5, 9]), np.float32([0.4, 0.5, 9])
    advantage, correction = v_trace(successor, reward, terminated, np.float32([2, 4, 100]), rho, trace, 0.5, 1.0)
    assert correction.tolist() == pytest.approx([1 + 0.5 * 0.4 * -0.5, -0.5, 0])
    assert advantage.tolist() == pytest.approx([1 + 0.5 * -0.5, -1, 0])
