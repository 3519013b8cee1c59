"""`network.body`, `network.norm`, `network.critic`, and Rainbow's layers."""

import copy
import shutil
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import reinforge as rf
from reinforge.capture.operands import Call
from reinforge.policy.networks.layers import BatchNorm, NoisyLinear
from tests.storage.test_stored_runs import STORED
from tests.support import learner_of, policy_for, quick, replayed, same_weights, stop_halfway
from tests.toys import Anything, Recall, Spot, Target


class Gated(nn.Module):
    def __init__(self, inputs, width: int = 24):
        super().__init__()
        self.layer = nn.Linear(inputs, 2 * width)

    def forward(self, features):
        value, gate = self.layer(features).chunk(2, 1)
        return value * gate.sigmoid()


def widths(module):
    return [it.out_features for it in module.modules() if isinstance(it, nn.Linear)]


def test_a_residual_block_adds_to_its_input_and_a_new_width_gets_a_projection():
    body = policy_for(body={"name": "residual", "expansion": 3}, hidden=[4, 4, 2], norm="none").body
    assert widths(body) == [4, 12, 4, 12, 4, 2, 6, 2]
    block = body.hidden[1]
    nn.init.zeros_(block.layers[-1].weight), nn.init.ones_(block.layers[-1].bias)
    assert block(torch.arange(4.0)).tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("norm", "wanted"),
    [("layer", [[-1, 1], [-1, 1]]), ("batch", [[-1, -1], [1, 1]]), ("rms", [[0.2, 1.4], [0.84853, 1.13137]])],
)
def test_each_norm_comes_before_the_activation(norm, wanted):
    _, layer, activation = policy_for(hidden=[2], norm=norm).body.hidden
    assert layer(torch.tensor([[[1.0, 7.0], [6.0, 8.0]]]))[0].tolist() == pytest.approx(np.array(wanted), abs=1e-4)
    assert isinstance(activation, nn.Tanh)


NETWORKS = {
    "residual": {"body": "residual", "hidden": [16]},
    "batch": {"norm": "batch", "hidden": [32, 32]},
    "rms": {"norm": "rms", "hidden": [16], "critic": {"body": Gated, "hidden": [], "norm": "none"}},
    "own": {"body": {"name": Gated, "width": 16}},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", NETWORKS)
def test_it_learns_natively_resumes_exactly_and_exports(name):
    algorithm = {"name": "sac", "minibatch_size": 32, "warmup_steps": 64, "rollout_length": 16, "learning_rate": 5e-3}
    experiment = rf.Experiment(env=Target, algorithm=algorithm, network=NETWORKS[name], steps=1024, engine="captured")
    with rf.Trainer(experiment) as trainer:
        trainer.train()
        tapes = [it.tape for step in learner_of(trainer)._steps for it in step.positional._captures.values()]
    assert tapes and not [it.function for tape in tapes for it in tape.entries if isinstance(it, Call)]
    run = rf.resume(stop_halfway(experiment))
    assert same_weights(trainer.policies["default"], run.policy())
    # The best constant action gets -1.5.
    assert run.evaluate(30).mean_return > -0.5
    rf.export(run.path, "policy.onnx", trust_code=True)


def test_the_critic_has_its_own_settings_and_takes_the_rest_from_the_actor():
    network = {"hidden": [8], "norm": "layer", "critic": {"hidden": [32, 16], "activation": "elu"}}
    run = rf.resume(stop_halfway(quick(network=network, steps=64)))
    policy = run.policy()
    assert (widths(policy.body), widths(policy.critic)) == ([8], [32, 16])
    assert [type(it) for it in policy.critic.hidden[:3]] == [nn.Linear, nn.LayerNorm, nn.ELU]
    with rf.Trainer(replayed("Pendulum-v1", "td3", network)) as trainer:
        assert widths(learner_of(trainer).objective.critics) == [32, 16, 1] * 2


@pytest.mark.parametrize("make", [quick, lambda env, **it: replayed(env, "sac", **it)], ids=["ppo", "sac"])
def test_a_critic_can_do_without_the_actors_memory(make):
    run = rf.train(make(Recall, network={"memory": "gru", "window": 2, "critic": {"memory": None}}, steps=64))
    assert list(run.policy().actor().state) == ["memory", "has_acted"]
    assert run.experiment.network.for_critic().memory is None


@pytest.mark.parametrize(
    ("algorithm", "network", "message"),
    [
        ("dqn", {"critic": {"hidden": [8]}}, "DQN has no critic"),
        ({"shared_critic": True}, {"critic": {"hidden": [8]}}, "cannot be shared"),
        ("ppo", {"critic": {"memory": "gru"}}, "network.critic.memory: needs network.memory"),
        ("ppo", {"critic": {"window": 4}}, "network.critic.window: not a setting"),
        ("ppo", {"body": Gated, "hidden": [8]}, "has no argument `hidden`"),
        ("ppo", {"body": Gated, "norm": "layer"}, "applies only to built-in layers"),
        ("ppo", {"critic": {"body": Gated, "hidden": [8]}}, "has no argument `hidden`"),
        ("ppo", {"body": lambda inputs: nn.Linear(inputs + 1, 2)}, r"failed on features \[2, 4\]"),
        ("ppo", {"body": "residual", "hidden": []}, "needs the width of each block"),
        ("ppo", {"norm": "layer", "hidden": []}, "network.norm: there is no hidden layer"),
    ],
)
def test_what_would_have_no_effect_is_refused(algorithm, network, message):
    with pytest.raises(rf.SettingsError, match=message):
        rf.Trainer({"env": "CartPole-v1", "algorithm": algorithm, "network": network})


def test_batch_normalisation_takes_its_statistics_over_time_and_batch():
    layer = BatchNorm(1)
    layer(torch.tensor([[[1.0], [3.0]], [[5.0], [7.0]]]))
    assert layer.running_mean.item() == pytest.approx(0.04)


def test_rainbow_on_images_has_two_noisy_streams_after_the_convolutions():
    policy = policy_for(spaces.Box(0, 255, (4, 84, 84), np.uint8), spaces.Discrete(6), algorithm="rainbow")
    layers = [it for it in policy.modules() if isinstance(it, nn.Linear)]
    assert [tuple(it.weight.shape) for it in layers] == [(512, 3136), (16, 512), (512, 3136), (96, 512)]
    assert all(isinstance(it, NoisyLinear) for it in layers)


@pytest.mark.parametrize("sides", [(43, 43), (64, 64), (96, 96), (84, 37)])
def test_every_pixel_reaches_the_features(sides):
    with rf.Trainer(quick(Spot, env_args={"shape": sides})) as trainer:
        picture = torch.rand(8, 1, *sides, requires_grad=True)
        trainer.policies["default"].body.encoder.catalog[0].convolutions(picture).sum().backward()
    assert picture.grad.abs().sum((0, 1)).all()


def test_a_policy_that_was_stored_without_padding_keeps_its_layers_and_one_with_it_is_captured():
    run = rf.train(quick(Spot, env_args={"shape": (43, 43)}, steps=64, engine="captured"))
    stored = run.policy().spec.model_dump(mode="json")
    del stored["padded_cnn"]
    policies = run.policy(), rf.NetworkPolicy(type(run.policy().spec)(**stored))
    assert [policy.body.encoder.catalog[0].dense[0].in_features for policy in policies] == [256, 64]


def test_the_streams_give_the_value_and_the_advantages():
    head = policy_for(actions=spaces.Discrete(2), algorithm={"name": "rainbow", "quantiles": 2}).head
    for stream, outputs in ((head.output.value, [10.0, 20.0]), (head.output.advantage, [1.0, 3.0, 8.0, 4.0])):
        stream[-1].weight.data.zero_(), stream[-1].bias.data.copy_(torch.tensor(outputs))
    assert head.by_leaf["action"].quantiles(head.output(torch.zeros(128))).tolist() == [[9, 11], [22, 18]]


@pytest.mark.slow
def test_rainbow_learns_from_pictures_and_exports():
    algorithm = {"name": "rainbow", "warmup_steps": 64, "minibatch_size": 16, "quantiles": 4}
    run = rf.train(Spot, algorithm, env_args={"shape": (16, 16), "value": 255}, steps=512, engine="captured")
    assert run.evaluate(20).mean_return == 1
    rf.export(run.path, "policy.onnx")


@pytest.mark.slow
def test_a_rainbow_run_of_the_first_release_keeps_its_network():

    run = rf.resume(shutil.copytree(STORED / "format-1/rainbow", "run"), steps=256)
    started = rf.train(
        replayed("CartPole-v1", {"name": "rainbow", "quantiles": 4}, {"hidden": [8]}, init_from=run.path, steps=48)
    )
    assert [type(it.policy().head.output) for it in (run, started)] == [NoisyLinear] * 2


def test_the_example_backbone_gets_standardised_pictures_and_stays_frozen_while_the_policy_learns(monkeypatch):
    def create_model(name, pretrained, num_classes):
        layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.AdaptiveAvgPool2d(1), nn.Flatten()
        model = nn.Sequential(*layers)
        model.pretrained_cfg = {"mean": (0.5, 0.0, 0.0), "std": (0.25, 1.0, 2.0)}
        return model

    monkeypatch.setitem(sys.modules, "timm", SimpleNamespace(create_model=create_model))
    env = partial(Anything, spaces.Box(0, 255, (16, 16, 3), np.uint8))
    with rf.Trainer(quick(env, network={"encoder": "examples.pretrained_backbone:Backbone", "hidden": [8]})) as trainer:
        body = trainer.policies["default"].body
        before = copy.deepcopy(body.state_dict())
        trainer.iterate()
    changed = {key for key, it in body.state_dict().items() if not torch.equal(it, before[key])}
    assert changed == {"hidden.0.weight", "hidden.0.bias"}
    backbone = body.encoder.custom
    backbone.model = nn.Identity()
    assert backbone(torch.ones(1, 16, 16, 3))[0, :, 0, 0].tolist() == [2, 1, 0.5]


def test_a_users_body_on_one_side_leaves_the_other_its_default_layers():
    policy = policy_for(body=Gated, critic={"body": "mlp"})
    assert (widths(policy.body), widths(policy.critic)) == ([48], [64, 64])
    policy = policy_for(critic={"body": Gated})
    assert (widths(policy.body), widths(policy.critic)) == ([64, 64], [48])


def test_a_norm_that_the_algorithm_relies_on_follows_a_users_encoder_and_one_without_layers_is_refused():
    body = policy_for(algorithm="pqn", encoder="torch.nn:Flatten").body
    assert sum(isinstance(it, nn.LayerNorm) for it in body.modules()) == 2
    with pytest.raises(rf.SettingsError, match="no hidden layer to normalise"):
        policy_for(encoder="torch.nn:Flatten", norm="layer")
    with pytest.raises(rf.SettingsError, match=r"network\.critic\.cnn: no input is an image"):
        policy_for(critic={"cnn": "nature"})


def test_a_batched_actor_refuses_flags_that_look_like_indices():
    with pytest.raises(rf.InputError, match="give them the dtype bool"):
        policy_for().actor(batch=4).reset(np.array([0, 0, 0, 1]))
