import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector

from reinforge.capture import Adam, CapturedFunction, flatten_parameters

engines = pytest.mark.parametrize("engine", ["eager", "captured"])


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 13), nn.Tanh(), nn.Linear(13, 1))


def updater(model, adam, engine):
    def update(x, rate):
        adam.backward(model(x).square().sum())
        return [adam.step(rate)]

    return CapturedFunction(update, name="update", engine=engine)


@engines
@pytest.mark.parametrize(("max_norm", "betas"), [(None, (0.9, 0.999)), (0.5, (0.9, 0.999)), (100, (0.0, 0.9))])
def test_matches_torch_adam_with_clipping(engine, max_norm, betas):
    mine, theirs = network(), network()
    step = updater(mine, Adam(mine.parameters(), max_grad_norm=max_norm, eps=1e-5, betas=betas), engine)
    optimiser = torch.optim.Adam(theirs.parameters(), eps=1e-5, betas=betas)
    for count, x in enumerate(torch.randn(20, 5, 3), 1):
        optimiser.param_groups[0]["lr"] = 0.01 / count
        optimiser.zero_grad()
        theirs(x).square().sum().backward()
        norm = nn.utils.clip_grad_norm_(theirs.parameters(), max_norm or np.inf)
        optimiser.step()
        assert step(x.numpy(), np.array(0.01 / count))[0] == pytest.approx(norm.item(), rel=1e-4)
    torch.testing.assert_close(mine.state_dict(), theirs.state_dict(), rtol=1e-5, atol=1e-6)


@engines
@pytest.mark.parametrize("good_steps", [0, 2])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_gradient_that_is_not_finite_changes_nothing(engine, good_steps, bad):
    adam = Adam(network().parameters(), max_grad_norm=1)
    step = CapturedFunction(lambda rate: [adam.step(rate)], name="apply", engine=engine)
    adam.gradient.normal_()
    for _ in range(good_steps):
        step(np.array(0.1))
    before = copy.deepcopy((adam.state_dict(), adam.weights))
    adam.gradient[3] = bad
    np.testing.assert_equal(step(np.array(0.1))[0], bad)
    torch.testing.assert_close((adam.state_dict(), adam.weights), before, rtol=0, atol=0)


@engines
def test_unused_and_frozen_parameters_stay_put(engine):
    model, unused = network(), nn.Parameter(torch.ones(2))
    model[0].requires_grad_(False)
    adam = Adam([unused, *model.parameters()], max_grad_norm=None)
    before = parameters_to_vector([unused, *model.parameters()])
    updater(model, adam, engine)(np.ones(3, np.float32), np.array(0.1))
    assert (parameters_to_vector([unused, *model.parameters()]) != before).tolist() == [False] * (2 + 52) + [True] * 14
    assert all(parameter.grad is None for parameter in model.parameters())
    assert set(adam.state_dict()) == {"mean", "square", "count"}


def test_flat_parameters_share_memory():
    model = network()
    before = copy.deepcopy(model.state_dict())
    flat = flatten_parameters([*model.parameters(), model[0].weight])
    assert flat.shape == (66,) and not flat.requires_grad
    flat *= 2
    torch.testing.assert_close(model.state_dict(), {name: 2 * value for name, value in before.items()})
    with pytest.raises(TypeError, match="float32"):
        flatten_parameters(model.double().parameters())
