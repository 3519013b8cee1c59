"""Actions whose parts depend on each other: `network.autoregressive`, dependent masks and `network.head`."""

import itertools
import math
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import reinforge as rf
from reinforge.capture import Noise
from reinforge.spaces import AgentSpec, ObservationReader, SpaceViolation
from tests.item_toys import Dispatch, PairHead, Pairs, Twins
from tests.support import policy_for, quick, same_weights, stop_halfway
from tests.toys import Anything

PPO = {"rollout_length": 16, "learning_rate": 5e-3, "epochs": 4}
ZONES = [[1, 1, 0], [0, 0, 1]]
PAIR = spaces.Dict(unit=spaces.Discrete(2), zone=spaces.Discrete(3))


def reader_for(first_mask, actions=PAIR):
    spec = AgentSpec.discover(spaces.Discrete(1), actions, in_info=True, has_method=False, first_mask=first_mask)
    return lambda mask: ObservationReader(spec).read(0, {"action_mask": mask})["mask"][0].astype(int).tolist()


def test_a_dependent_mask_is_read_by_key_or_by_element_and_a_plain_one_then_holds_for_every_choice():
    read = reader_for({"zone": ZONES})
    assert read({"unit": [1, 0], "zone": ZONES}) == [1, 0, 1, 1, 0, 0, 0, 1]
    assert read({"zone": [0, 1, 0]}) == [1, 1, 0, 1, 0, 0, 1, 0]
    assert reader_for(([1, 1], ZONES), spaces.MultiDiscrete([2, 3]))(([0, 1], ZONES)) == [0, 1, 1, 1, 0, 0, 0, 1]
    assert read({"unit": [1, 0], "zone": [[1, 0, 0], [0, 0, 0]]}) == [1, 0, 1, 0, 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("first", "mask", "message"),
    [
        ({"zone": ZONES}, {"zone": [[1, 0, 0], [0, 0, 0]]}, r"allows nothing for element 1 .* legal choices \[1\]"),
        ({"zone": ZONES}, {"zone": np.transpose(ZONES)}, r"needs the shape \(2, 3\), not \(3, 2\)"),
        ({"zone": [1, 1, 1]}, {"zone": ZONES}, "but the first mask did not"),
    ],
)
def test_a_faulty_dependent_mask_is_named(first, mask, message):
    with pytest.raises(SpaceViolation, match=message):
        reader_for(first)(mask)


def test_probabilities_are_the_product_of_each_parts_given_the_earlier_ones():
    agent = AgentSpec.discover(spaces.Discrete(1), PAIR, in_info=True, has_method=False, first_mask={"zone": ZONES})
    head = rf.NetworkPolicy(rf.PPO().policy_spec(agent, rf.Network(), ())).head
    for weights in head.parameters():
        nn.init.zeros_(weights)
    distribution = head(torch.zeros(3, 64), torch.tensor([1, 1, 1, 1, 0, 0, 0, 1]).bool().expand(3, 8))
    action = {"action/unit": torch.tensor([[0], [0], [1]]), "action/zone": torch.tensor([[0], [1], [2]])}
    assert distribution.log_prob(action).exp().tolist() == pytest.approx([0.25, 0.25, 0.5])
    assert distribution.entropy(action).tolist() == pytest.approx([math.log(4), math.log(4), math.log(2)])
    with pytest.raises(rf.SettingsError, match=r"call entropy\(minibatch\)"):
        distribution.entropy()


def test_samples_follow_log_prob_and_the_parts_depend_on_each_other():
    head = policy_for(actions=spaces.MultiDiscrete([2, 3]), autoregressive=True).head
    for weights in head.parameters():
        nn.init.normal_(weights, std=0.2)
    every = torch.tensor(list(itertools.product(range(2), range(3))))
    with torch.no_grad():
        chances = head(torch.zeros(6, 64), None).log_prob({"action": every}).exp()
        drawn = head(torch.zeros(5000, 64), None).sample(Noise(0))["action"]
    assert chances.sum() == pytest.approx(1)
    assert (drawn[:, None] == every).all(-1).float().mean(0) == pytest.approx(chances, abs=0.025)
    assert (chances[:3] / chances[:3].sum() - chances[3:] / chances[3:].sum()).abs().max() > 0.05


def test_ppo_learns_a_pair_under_a_dependent_mask_and_the_policy_is_cloned_and_exported():
    run = rf.train(Dispatch, algorithm=PPO, steps=2500, engine="captured")
    assert run.evaluate(50).mean_return == 1
    rf.export(run.path, "policy.onnx", trust_code=True)
    cloned = rf.train(
        Dispatch, algorithm={"name": "bc", "learning_rate": 1e-2}, dataset=run.record("data", 100), steps=150
    )
    assert cloned.evaluate(50).mean_return == 1
    observation, info = Dispatch().reset(seed=0)
    decision = rf.load(run.path).actor().decide(observation, info=info)
    taken = [decision.probabilities[f"action/{key}"][value] for key, value in decision.action.items()]
    assert decision.log_prob == pytest.approx(np.log(taken).sum(), abs=1e-5)


@pytest.mark.parametrize("network", [{"autoregressive": True}, {"head": PairHead}], ids=["built in", "the user's"])
def test_a_joint_head_keeps_every_equal_pair_likely_which_independent_parts_cannot(network):
    run = rf.train(Twins, algorithm=PPO | {"entropy_coef": 0.5}, network=network, steps=4000, engine="captured")
    actors = rf.load(run.path, trust_code=True).actor(explore=True, seed=0, batch=1000)
    first, second = actors.act(np.zeros(1000, int)).T
    assert min(np.mean((first == it) & (second == it)) for it in range(3)) > 0.2


def test_the_default_entropy_has_the_entropys_gradient_on_average():
    logits = torch.linspace(-1, 1, 9).requires_grad_()
    every = {"action": torch.tensor(list(itertools.product(range(3), repeat=2)))}
    estimate = (logits.softmax(0).detach() * Pairs(logits.expand(9, 9)).entropy(every)).sum()
    exact = -(logits.softmax(0) * logits.log_softmax(0)).sum()
    assert estimate.item() == pytest.approx(exact.item())
    assert torch.autograd.grad(estimate, logits)[0] == pytest.approx(torch.autograd.grad(exact, logits)[0], abs=1e-6)


def test_mixed_parts_with_memory_and_a_mask_resume_exactly():
    actions = spaces.Dict(kind=spaces.Discrete(3), force=spaces.Box(-1, 1, (2,)), bits=spaces.MultiBinary(2))
    env = partial(Anything, actions=actions, mask="action_mask")
    experiment = partial(quick, env, network={"autoregressive": True, "memory": "gru", "window": 4}, steps=128)
    resumed = rf.resume(stop_halfway(experiment()), env=env)
    assert same_weights(rf.load(rf.train(experiment()).path), rf.load(resumed.path))


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (Dispatch, {"algorithm": "dqn"}, "its mask depends on earlier choices: DQN needs"),
        (Twins, {"algorithm": "sac", "network": {"autoregressive": True}}, "network.autoregressive: SAC needs"),
        (Twins, {"algorithm": "pqn", "network": {"head": PairHead}}, "network.head: PQN needs"),
        (Twins, {"network": {"head": PairHead, "autoregressive": True}}, "does not apply with network.head"),
        (Dispatch, {"network": {"head": PairHead}}, "gave the action {'action'.*and not {'action/unit'"),
        (Twins, {"network": {"head": "torch.nn:Identity"}}, "network.head: .* failed on features"),
    ],
)
def test_a_head_that_cannot_work_is_refused_at_the_start(env, settings, message):
    with pytest.raises(rf.SettingsError, match=message):
        rf.Trainer(rf.Experiment(env=env, **settings))
