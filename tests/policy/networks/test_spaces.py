import json
import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import reinforge as rf
from reinforge.capture import Noise
from reinforge.policy.networks.continuous import Dirichlet, Gaussian, SquashedGaussian
from reinforge.policy.networks.encoders import AsFloats
from reinforge.spaces.json_form import space_from_json, space_to_json
from tests.support import policy_for, quick, watch_tables
from tests.toys import Anything, Spot


def uniform(actions):
    head = policy_for(actions=actions).head
    return head, head(torch.zeros(500, 64), None)


def test_discrete_observations_count_from_their_start():
    assert AsFloats(spaces.Discrete(3, start=5))(torch.tensor([7])).tolist() == [[0, 0, 1]]
    encode = AsFloats(spaces.MultiDiscrete([[2], [3]], start=[[1], [-1]]))
    assert encode(torch.tensor([[[2], [-1]]])).tolist() == [[0, 1, 1, 0, 0]]


def test_discrete_actions_count_from_their_start():
    env = Anything(actions=spaces.Discrete(3, start=-1))
    rf.train(quick(lambda: env, num_envs=1, steps=64))
    assert set(env.received) == {-1, 0, 1}


@pytest.mark.parametrize(
    ("space", "count"), [(spaces.MultiDiscrete([[2, 3], [4, 5]]), 120), (spaces.MultiBinary([2, 3]), 2**6)]
)
def test_a_uniform_choice_of_several_elements(space, count):
    head, distribution = uniform(space)
    action = distribution.sample(Noise(0))
    assert head.to_env(action)["action"].shape == (500, *space.shape)
    assert distribution.log_prob(action).detach() == pytest.approx(-math.log(count))
    assert distribution.entropy().detach() == pytest.approx(math.log(count))


def test_samples_follow_the_probabilities():
    family = uniform(spaces.Discrete(3))[0].by_leaf["action"]
    parameters = family.prepare(torch.tensor([0.7, 0.2, 0.1]).log().expand(20_000, 3), None)
    shares = family.sample(parameters, Noise(0)).flatten().bincount() / 20_000
    assert shares.tolist() == pytest.approx([0.7, 0.2, 0.1], abs=0.01)


def test_gaussian_arithmetic():
    family = Gaussian(spaces.Box(-1, 1, (2,)), log_std=math.log(2))
    assert family.log_prob(torch.tensor([0.0, 1]), torch.tensor([2.0, 1])).item() == pytest.approx(-3.724171)
    assert family.entropy(torch.zeros(2)).item() == pytest.approx(4.224171)
    assert family.sample(torch.zeros(10_000, 2), Noise(0)).std().item() == pytest.approx(2, abs=0.05)


def test_squashed_gaussian_arithmetic():
    family = SquashedGaussian(spaces.Box(-1, 1, (1,)))
    # N(1; 0, 1) divided by the slope of tanh at 1.
    assert family.log_prob(torch.zeros(2), torch.tensor([1.0]).tanh()).item() == pytest.approx(-0.551377, abs=1e-5)
    parameters = torch.tensor([0.5, -0.5]).expand(20_000, 2)
    action, log_prob = family.sample_with_log_prob(parameters, Noise(0))
    torch.testing.assert_close(log_prob, family.log_prob(parameters, action), atol=1e-3, rtol=0)
    assert family.entropy(parameters[0]).item() == pytest.approx(-log_prob.mean().item(), abs=0.02)


def test_a_simplex_action_is_drawn_from_the_actors_own_noise():
    family = Dirichlet(rf.Simplex(3))
    concentration = torch.tensor([1.0, 2.0, 7.0])
    parameters = concentration.expand(100_000, 1, 3)
    drawn = family.sample(parameters, Noise(0))
    assert drawn.equal(family.sample(parameters, Noise(0)))
    exact = torch.distributions.Dirichlet(concentration)
    assert drawn.mean(0).tolist() == pytest.approx(exact.mean.tolist(), rel=0.01)
    assert drawn.var(0).tolist() == pytest.approx(exact.variance.tolist(), rel=0.03)
    assert -family.log_prob(parameters, drawn).mean().item() == pytest.approx(exact.entropy().item(), abs=0.01)


@pytest.mark.parametrize("output", [-50.0, 0.0, 50.0])
def test_a_simplex_action_is_shares_of_a_whole(output):
    space = rf.Simplex((3, 4))
    family = Dirichlet(space)
    parameters = family.prepare(torch.tensor([output, output, -50, 50] * 3).expand(200, 12), None)
    for action in (family.sample(parameters, Noise(0)), family.mode(parameters)):
        assert all(space.contains(row) for row in family.to_env(action).numpy())
        assert family.log_prob(parameters, action).isfinite().all()
    assert space.contains(space.sample())
    assert not space.contains(np.full((3, 4), 0.3, np.float32))


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(np.array([-1, 0, -np.inf]), np.array([1, np.inf, np.inf]), dtype=np.float64),
        spaces.Box(0.1, 0.7, (2, 2), np.float64),
        spaces.Box(0.1, 0.7, (), np.float16),
        spaces.Box(np.finfo(np.float32).min, np.finfo(np.float32).max, (2,)),
        spaces.Box(0, 255, (2,), np.uint8),
        spaces.Box(-np.inf, np.inf, (2,), np.int64),
        spaces.Box(3, 3, (1,)),
        spaces.Discrete(1),
        spaces.Discrete(3, dtype=np.int8),
    ],
    ids=str,
)
def test_the_env_always_gets_a_member_of_its_space(space):
    env = Anything(actions=space)
    rf.train(quick(lambda: env, num_envs=1, steps=48))
    assert len(env.received) == 48
    assert np.abs(np.array(env.received, float)).max() < 1000


def test_each_whole_number_gets_an_equal_share_of_the_unit_range():
    family = Gaussian(spaces.Box(1, 4, (1,), np.int64))
    inside = torch.tensor([-9, -0.51, -0.49, -0.01, 0.01, 0.49, 0.51, 9])[:, None]
    assert family.to_env(inside).flatten().tolist() == [1, 1, 2, 2, 3, 3, 4, 4]


def test_a_distribution_applies_to_the_leaves_that_it_fits():
    actions = spaces.Dict(a=spaces.Box(-1, 1, (2,)), b=spaces.Discrete(2), c=spaces.Box(0, np.inf, (1,)))
    spec = policy_for(actions=actions, distribution="squashed_gaussian").spec
    assert [part.name for part in spec.distributions.values()] == ["squashed_gaussian", "categorical", "gaussian"]
    with pytest.raises(rf.SettingsError, match="fits no part"):
        policy_for(actions=actions["c"], distribution="squashed_gaussian")
    with pytest.raises(rf.SettingsError, match="PPO needs probabilities"):
        rf.train("Pendulum-v1", network={"distribution": "deterministic"})


def test_key_order_does_not_matter():
    items = [("b", spaces.Box(-1, 1, (2,))), ("a", spaces.Box(-1, 1, (2,)))]
    first, second = (policy_for(spaces.Dict(it), spaces.Box(-1, 1, (1,))) for it in (items, items[::-1]))
    observation = {"a": [0.1, 0.2], "b": [0.3, 0.4]}
    assert first.actor().act(observation) == second.actor().act(dict(reversed(observation.items())))
    run = rf.train(quick(lambda: Anything(spaces.Dict(items), spaces.Box(-1, 1, (1,))), steps=32))
    actor = rf.load(run.path).actor()
    assert actor.act(observation) == actor.act(dict(reversed(observation.items())))
    assert actor.act(observation) != actor.act({"a": observation["b"], "b": observation["a"]})
    assert run.evaluate(1, env=lambda: Anything(spaces.Dict(items[::-1]), spaces.Box(-1, 1, (1,)))).lengths


def test_a_pixel_is_stored_as_a_byte_and_seen_as_a_fraction():
    seen = []
    with rf.Trainer(quick(Spot, env_args={"shape": (36, 36, 3), "value": 255}, engine="eager")) as trainer:
        first = next(it for it in trainer.policies["default"].modules() if isinstance(it, nn.Conv2d))
        first.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
        tables = watch_tables(trainer)
        trainer.iterate()
    assert (tables[0]["observation"].dtype, tables[0]["observation"].max()) == (np.uint8, 255)
    assert {(tuple(it.shape[1:]), it.max().item()) for it in seen} == {((3, 36, 36), 1.0)}


@pytest.mark.parametrize(
    ("env_args", "cnn", "description"),
    [
        ({"shape": (5, 5)}, "auto", "flat"),
        ({"shape": (7, 7, 3)}, "grid", "grid CNN, 3 channels last"),
        ({"shape": (3, 10, 10), "width_axis": 2}, "auto", "grid CNN, 3 channels first"),
        ({"shape": (36, 40), "value": 255}, "auto", "nature CNN, 1 channels first"),
        ({"shape": (2, 16, 16, 3), "width_axis": 2, "value": 255}, "residual", "residual CNN, 6 channels last"),
    ],
)
@pytest.mark.slow
def test_grids_and_images_learn(env_args, cnn, description):
    run = rf.train(quick(Spot, {"learning_rate": 1e-3}, env_args=env_args, network={"cnn": cnn}, engine="captured"))
    assert run.policy().body.encoder.describe() == {"observation": description}
    assert run.evaluate(20).mean_return == 1


def test_a_cnn_that_does_not_fit_is_refused():
    with pytest.raises(rf.SettingsError, match="nature needs sides of 36"):
        policy_for(spaces.Box(0, 255, (20, 20, 3), np.uint8), cnn="nature")


class Unknown(spaces.Space):
    def sample(self, mask=None):
        return None


def test_an_unsupported_space_is_refused_with_its_path():
    with pytest.raises(rf.SettingsError, match=r"observation/orders/1 is a Unknown space.*FilterObservation"):
        rf.train(lambda: Anything(spaces.Dict(orders=spaces.Tuple([spaces.Discrete(2), Unknown()]))))
    with pytest.raises(rf.SettingsError, match="action/0 is a Text space, which is not supported"):
        rf.train(lambda: Anything(actions=spaces.Tuple([spaces.Text(5)])))


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(np.array([-np.inf, 0.1], np.float32), np.array([0.3, np.inf], np.float32)),
        spaces.Box(-np.inf, np.inf, (2,), np.int64),
        spaces.Box(0, 1, (2,), bool),
        spaces.Dict([("z/y", spaces.MultiBinary([2, 3])), (3, spaces.Tuple([rf.Simplex(3), spaces.MultiBinary(2)]))]),
        spaces.MultiDiscrete([[2, 3]], np.int8, start=[[-1, 4]]),
    ],
    ids=str,
)
def test_a_space_survives_json(space):
    assert space_from_json(json.loads(json.dumps(space_to_json(space), allow_nan=False))) == space


@pytest.mark.slow
def test_atari_gets_the_standard_preprocessing():
    run = rf.train(quick("ALE/Pong-v5", num_envs=1, steps=16))
    env, policy = run.make_env(), rf.load(run.path)
    assert env.observation_space == spaces.Box(0, 255, (4, 84, 84), np.uint8)
    assert policy.connectors.shape_reward(np.array([7.0, -3])).tolist() == [1, -1]
    assert policy.critic is None
    assert env.action_space.contains(policy.actor().act(env.reset(seed=0)[0]))
