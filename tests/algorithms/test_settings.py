"""Each setting of an algorithm has the effect that it states."""

import math

import pytest
import torch
from torch import nn

import reinforge as rf
from tests.games import Signs
from tests.support import ROOT, learner_of, policy_for, quick, replayed, same_weights

DATASET = ROOT / "tests/storage/stored/format-1/dataset-v0"


def pendulum(name, **algorithm):
    return replayed("Pendulum-v1", {"name": name} | algorithm, steps=64, engine="eager")


def offline(name, **algorithm):
    algorithm |= {"name": name, "minibatch_size": 8}
    return rf.Experiment(algorithm=algorithm, dataset=DATASET, network={"hidden": [8]}, steps=3, engine="eager")


def on_policy(name, **algorithm):
    return quick(
        "Pendulum-v1", {"name": name} | algorithm, steps=64, engine="eager", dataset=DATASET if name == "gail" else None
    )


def dqn(name, **algorithm):
    return replayed(algorithm={"name": name, "prioritized": True} | algorithm, steps=96, engine="eager")


@pytest.mark.parametrize(
    ("experiment", "name", "changed"),
    [
        (on_policy, "impala", {"rho_clip": 0.5}),
        (on_policy, "appo", {"trace_clip": 0.5}),
        (on_policy, "gail", {"discriminator_learning_rate": 0.1}),
        (dqn, "dqn", {"priority_exponent": 0}),
        (dqn, "dqn", {"importance_exponent": 0}),
        (dqn, "dqn", {"random_warmup": False, "exploration": "greedy"}),
        (dqn, "dqn", {"dueling": True}),
        (pendulum, "td3", {"target_noise": 1}),
        (pendulum, "td3", {"target_noise_clip": 0.01}),
        (pendulum, "tqc", {"dropped_quantiles": 20}),
        (offline, "cql", {"conservative_coef": 0}),
        (offline, "cql", {"sampled_actions": 1}),
    ],
    ids=lambda it: next(iter(it)) if isinstance(it, dict) else "",
)
def test_a_setting_changes_what_is_learned(experiment, name, changed):
    others = dict(list(changed.items())[1:])
    assert not same_weights(
        rf.train(experiment(name, **others)).policy(), rf.train(experiment(name, **changed)).policy()
    )


def test_td3_steps_its_actor_once_for_each_delay():
    with rf.Trainer(pendulum("td3", policy_delay=4, critics=3)) as trainer:
        trainer.train()
        learner = learner_of(trainer)
    assert [adam.count.max().item() for adam in learner._optimizers] == [4, 1]
    assert len(learner.objective.critics.networks) == 3


@pytest.mark.parametrize(("target", "direction"), [(5, 1), (-5, -1)])
def test_the_temperature_starts_where_it_is_told_and_moves_toward_the_target_entropy(target, direction):
    with rf.Trainer(pendulum("sac", initial_temperature=0.3, target_entropy=target, learning_rate=0.01)) as trainer:
        trainer.train()
        temperature = learner_of(trainer).objective.temperature.item()
    assert temperature == pytest.approx(0.3 * math.exp(4 * 0.01 * direction), rel=1e-3)


def test_the_mixer_has_its_width():
    with rf.Trainer(replayed(Signs, {"name": "qmix", "mixer_size": 5})) as trainer:
        ((name, policy),) = trainer.policies.items()
        hypernetwork = learner_of(trainer, name).objective.mixer.maker
    assert hypernetwork[-1].out_features == (len(policy.spec.agents) + 2) * 5 + 1


@pytest.mark.parametrize(("name", "layer"), [("gelu", nn.GELU), ("leaky_relu", nn.LeakyReLU), ("silu", nn.SiLU)])
def test_hidden_layers_have_their_activation(name, layer):
    assert isinstance(policy_for(activation=name).body.hidden[1], layer)


@pytest.mark.parametrize("name", ["orthogonal", "pytorch"])
def test_only_orthogonal_initialization_gives_orthogonal_weights(name):
    weight = policy_for(hidden=[8, 8], initialization=name).body.hidden[2].weight
    assert torch.allclose(weight @ weight.T, 2 * torch.eye(8), atol=1e-5) == (name == "orthogonal")
