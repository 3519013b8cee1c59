"""Under every engine, a user's module behaves as in a plain PyTorch loop with `torch.optim`."""

import logging

import numpy as np
import pytest
import torch

import reinforge as rf
from reinforge.capture import look_for_changes
from reinforge.core.global_randomness import GlobalRandomness
from reinforge.learner import Learner
from tests.capture.odd_modules import MODULES
from tests.support import policy_for

# A large epsilon keeps Adam from magnifying the rounding errors of gradients near zero.
RATE, EPSILON = 0.02, 1e-3
DATA = np.random.default_rng(0).normal(size=(6, 5, 8, 4)).astype(np.float32)


def loss_of(module, x):
    return (module(x) - x.flip(-1)).square().mean()


def in_plain_pytorch(module):
    optimiser = torch.optim.Adam(module.parameters(), RATE, eps=EPSILON)

    def learn(x):
        optimiser.zero_grad()
        loss_of(module, torch.tensor(x)).backward()
        for parameter in module.parameters():
            parameter.grad = parameter.grad if parameter.grad is None else parameter.grad.to_dense()
        optimiser.step()

    def predict(x):
        modes = {it: it.training for it in module.modules()}
        with torch.no_grad():
            result = module.eval()(torch.tensor(x)).numpy()
        for part, mode in modes.items():
            part.training = mode
        return result

    return learn, predict


class Regression(rf.Objective):
    def __init__(self, learner, module):
        super().__init__(learner)
        self.module = module
        self.minimize = learner.minimizer(lambda it: (loss_of(module, it["x"]), {}), [module], RATE, eps=EPSILON)
        self.predict = learner.capture(lambda it: {"y": module(it["x"])}, "prediction")


def learner_for(module, engine):
    class Fitting(rf.Algorithm):
        def build(self, learner):
            return Regression(learner, module)

    with GlobalRandomness(1):
        return Learner(policy_for(), Fitting(), 0, engine)


def outcome(module, learn, predict):
    predictions = []
    for iteration, minibatches in enumerate(DATA):
        module.between(iteration)
        look_for_changes()
        predictions.append(predict(minibatches[0]))
        for x in minibatches:
            learn(x)
    modes = [it.training for it in module.modules()]
    return predictions, module.state_dict(), modes, getattr(module, "calls", 0), torch.get_rng_state()


@pytest.mark.parametrize("engine", ["auto", "eager"])
@pytest.mark.parametrize("kind", MODULES, ids=lambda kind: kind.__name__)
@pytest.mark.slow
def test_a_module_learns_and_predicts_as_in_a_plain_loop(kind, engine, caplog):
    with GlobalRandomness(0):
        module = kind()
        expected = outcome(module, *in_plain_pytorch(module))
    with GlobalRandomness(0):
        module = kind()
        learner = learner_for(module, engine)
        objective = learner.objective
        found = outcome(module, lambda x: objective.minimize({"x": x}), lambda x: objective.predict({"x": x})["y"])
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-3)

    warnings = [it.getMessage() for it in caplog.records if it.levelno == logging.WARNING and "capture" in it.name]
    if engine == "auto" and kind.eager:
        (about_update,) = [it for it in warnings if it.startswith("update")]
        assert kind.eager in about_update and learner.engine == "eager"
    else:
        assert not warnings and learner.engine == {"auto": "captured"}.get(engine, engine)
