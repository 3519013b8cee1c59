import numpy as np
import pytest
import torch
from torch import nn

import reinforge as rf
from examples.reinforce import Reinforce
from reinforge.capture import CapturedFunction
from reinforge.capture.operands import Call
from reinforge.learner.optimizers import build_optimizer
from tests.support import learner_of, quick, replayed, same_weights, stop_halfway


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 13), nn.Tanh(), nn.Linear(13, 1))


@pytest.mark.parametrize(
    ("name", "theirs", "settings"),
    [
        ("adam", torch.optim.Adam, {"weight_decay": 0.1, "betas": (0.5, 0.9)}),
        ("adamw", torch.optim.AdamW, {}),
        ("adamw", torch.optim.AdamW, {"weight_decay": 2.0}),
        ("rmsprop", torch.optim.RMSprop, {}),
        ("rmsprop", torch.optim.RMSprop, {"momentum": 0.5, "centered": True, "weight_decay": 0.1, "alpha": 0.9}),
        ("sgd", torch.optim.SGD, {}),
        ("sgd", torch.optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        ("nadam", torch.optim.NAdam, {"weight_decay": 0.1}),
    ],
)
def test_it_takes_the_steps_of_torch_optim(name, theirs, settings):
    mine, twin = network(), network()
    optimizer = build_optimizer(rf.PPO(optimizer={"name": name, **settings}).optimizer, mine.parameters(), 0.5, 1e-8)
    reference = theirs(twin.parameters(), **settings)

    def update(x, rate):
        optimizer.backward(mine(x).square().sum())
        return [optimizer.step(rate)]

    step = CapturedFunction(update, name="update", engine="captured" if optimizer.is_capturable else "eager")
    for count, x in enumerate(torch.randn(20, 5, 3), 1):
        reference.param_groups[0]["lr"] = 0.01 / count
        reference.zero_grad()
        twin(x).square().sum().backward()
        nn.utils.clip_grad_norm_(twin.parameters(), 0.5)
        reference.step()
        step(x.numpy(), np.array(0.01 / count))
    torch.testing.assert_close(mine.state_dict(), twin.state_dict(), rtol=1e-4, atol=1e-5)
    assert optimizer.is_capturable == (name != "nadam")
    assert not [it for capture in step._captures.values() for it in capture.tape.entries if isinstance(it, Call)]


@pytest.mark.parametrize("name", ["adamw", "sgd", "Adamax"])
def test_a_single_number_does_not_decay(name):
    weight, number = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(()))
    optimizer = build_optimizer(
        rf.PPO(optimizer={"name": name, "weight_decay": 0.5}).optimizer, [weight, number], None, 1e-8
    )
    optimizer.backward(0 * (weight.sum() + number))
    optimizer.step(torch.tensor(0.1))
    assert (weight < 1).all() and number == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "optimizer",
    [{"name": "rmsprop", "momentum": 0.5}, {"name": torch.optim.RAdam, "betas": [0.8, 0.9]}, "Muon", "sgd"],
    ids=str,
)
def test_a_run_resumes_exactly(optimizer):
    experiment = replayed("Pendulum-v1", {"name": "sac", "optimizer": optimizer}, steps=96, engine="captured")
    whole = rf.train(experiment)
    assert same_weights(whole.policy(), rf.resume(stop_halfway(experiment)).policy())
    assert not same_weights(whole.policy(), rf.train(replayed("Pendulum-v1", "sac", steps=96)).policy())


def test_an_algorithm_cannot_declare_the_learners_settings_as_something_else():
    class OwnOptimizer(Reinforce):
        optimizer: str = "mine"

    class OwnLosses(Reinforce):
        losses: int = 2

    for algorithm, name in ((OwnOptimizer, "optimizer"), (OwnLosses, "losses")):
        with pytest.raises(rf.SettingsError, match=rf"^algorithm\.{name}: is a built-in setting"):
            rf.Experiment(env="CartPole-v1", algorithm=algorithm)


class Slowing(torch.optim.SGD):
    def step(self):
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            group["lr"] /= group["count"]
        super().step()


def test_state_that_an_optimizer_keeps_in_its_groups_is_resumed():
    experiment = quick(algorithm={"optimizer": Slowing}, steps=64, engine="eager")
    assert same_weights(rf.train(experiment).policy(), rf.resume(stop_halfway(experiment)).policy())


def test_crossq_keeps_its_betas_beside_other_settings():
    given = rf.CrossQ(optimizer={"name": "adamw", "weight_decay": 0.1}).optimizer.settings
    assert given == {"betas": [0.5, 0.999], "weight_decay": 0.1}


def test_curiosity_keeps_adam():
    with rf.Trainer(quick(algorithm={"optimizer": "sgd", "curiosity": "rnd"})) as trainer:
        assert [type(it).__name__ for it in learner_of(trainer)._optimizers] == ["SGD", "Adam"]


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        ("adamx", "no optimizer named 'adamx'. Did you mean"),
        ({"name": "adam", "lr": 0.1}, "use algorithm.learning_rate"),
        ({"name": "sgd", "momentun": 0.1}, "algorithm.optimizer.momentun: .* Did you mean 'momentum'"),
        ({"name": "adam", "betas": [0.9, 1]}, "algorithm.optimizer.betas.1: should be less than 1"),
        ({"name": "RAdam", "eps": -1}, "Invalid epsilon"),
        ({"name": "Adam", "amsgrad": True}, "the built-in adam lacks it. Name torch.optim.Adam instead"),
        ("LBFGS", "must compute the loss several times"),
        (nn.Linear, "should be a subclass of torch.optim.Optimizer"),
    ],
)
def test_a_bad_optimizer_is_refused(optimizer, message):
    with pytest.raises(rf.SettingsError, match=message):
        rf.Trainer(quick(algorithm={"optimizer": optimizer}))
