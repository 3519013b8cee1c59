import numpy as np
import pytest
import torch
from scipy import stats

from reinforge.capture import CapturedFunction, Noise


def test_engines_draw_identical_numbers():
    def draws(engine):
        noise = Noise(7)
        step = CapturedFunction(
            lambda: [noise.uniform((3, 5)), noise.normal([11]), noise.normal(())], name="test", engine=engine
        )
        return [step() for _ in range(9)], noise.state

    torch.testing.assert_close(draws("captured"), draws("eager"), rtol=0, atol=0)


def test_the_state_dict_continues_the_stream():
    first, second = Noise(1), Noise(2)
    first.normal([5])
    second.load_state_dict(first.state_dict())
    assert torch.equal(first.uniform([9]), second.uniform([9]))
    assert not torch.equal(first.uniform([9]), first.uniform([9]))


@pytest.mark.parametrize(("method", "reference"), [("uniform", "uniform"), ("normal", "norm")])
def test_draws_are_independent_and_follow_their_distribution(method, reference):
    values = getattr(Noise(0), method)([200_000]).numpy()
    assert values.dtype == np.float32
    assert stats.kstest(values, reference).pvalue > 0.01
    assert all(abs(np.corrcoef(values[lag:], values[:-lag])[0, 1]) < 0.01 for lag in (1, 2, 8))


def test_uniform_numbers_never_reach_their_bounds():
    noise = Noise(0)
    extremes = torch.stack([torch.stack(noise.uniform([2**20]).aminmax()) for _ in range(48)])
    assert (extremes.min(), extremes.max()) == (2**-24, 1 - 2**-24)


def test_seeds_give_unrelated_streams():
    streams = np.stack([Noise(seed).uniform([20_000]) for seed in (0, 1, 2, 2**32, 2**62, 2**63 - 1)])
    assert np.abs(np.corrcoef(streams) - np.eye(6)).max() < 0.03
    assert len(np.intersect1d(streams[0], streams[1])) < 100
