import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper

import reinforge as rf
from reinforge.capture import Noise
from reinforge.policy.networks.distributions import Categorical
from reinforge.spaces import AgentSpec, SpaceViolation
from reinforge.spaces.masks import MaskReader
from tests.support import policy_for, quick, runner_for
from tests.toys import Anything, Counter

PLACES = ["observation", "action_mask", "action_masks", "method"]


class Masked(gym.Wrapper):
    """Puts `mask(time)` in info."""

    def __init__(self, actions, mask):
        super().__init__(Counter(action_space=actions))
        self.mask = mask

    def info(self):
        mask = self.mask(self.env.time)
        return {} if mask is None else {"action_mask": mask}

    def reset(self, **arguments):
        return self.env.reset(**arguments)[0], self.info()

    def step(self, action):
        return *self.env.step(action)[:4], self.info()


def test_illegal_logits_have_no_probability_and_no_gradient():
    family, mask = Categorical(spaces.Discrete(8000)), torch.zeros(8000, dtype=torch.bool)
    mask[[5, 70]] = True
    logits = torch.zeros(8000).index_fill(0, torch.tensor([9]), 1e9).requires_grad_()
    parameters = family.prepare(logits, mask)
    entropy = family.entropy(parameters)
    (entropy + family.log_prob(parameters, torch.tensor([5]))).backward()
    assert parameters.exp()[0, mask].tolist() == pytest.approx([0.5, 0.5])
    assert entropy.item() == pytest.approx(math.log(2))
    assert logits.grad[mask].tolist() == pytest.approx([0.5, -0.5], abs=1e-6)
    assert not logits.grad[~mask].any()
    assert set(family.sample(parameters.expand(200, 1, 8000), Noise(0)).flatten().tolist()) == {5, 70}


@pytest.mark.parametrize(
    ("actions", "mask", "seen"),
    [
        (spaces.Discrete(3, start=-1), [1, 0, 0], {(-1,)}),
        (spaces.MultiDiscrete([3, 2]), np.array([1, 0, 1, 0, 1]), {(0, 1), (2, 1)}),
        (spaces.MultiDiscrete([3, 2]), ([1, 0, 1], np.array([False, True])), {(0, 1), (2, 1)}),
        (spaces.MultiBinary(2), [[0, 1], [1, 1]], {(1, 0), (1, 1)}),
        (spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3)]), (None, [0, 0, 1]), {(0, 2), (1, 2)}),
    ],
)
def test_only_legal_actions_occur(actions, mask, seen):
    env = Masked(actions, lambda time: mask)
    runner_for(lambda: env).collect(60)
    assert {tuple(np.ravel(action)) for action in env.env.received} == seen


def test_a_mask_by_key_follows_the_key():
    actions = spaces.Dict([("z", spaces.Discrete(2)), ("a", spaces.Discrete(2)), ("speed", spaces.Box(0, 1, (1,)))])
    actor = policy_for(actions=actions, mask="action_mask").actor(explore=True)
    drawn = [actor.act([0, 0, 0], info={"action_mask": {"a": [1, 0], "z": [0, 1]}}) for _ in range(20)]
    assert {(it["z"], it["a"]) for it in drawn} == {(1, 0)}


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
@pytest.mark.parametrize("place", PLACES)
def test_masks_are_found_under_wrappers_and_in_vector_envs(place, mode):
    def make():
        return gym.wrappers.TimeLimit(gym.Wrapper(Anything(mask=place)), 5)

    env = (lambda: VectorWrapper(SyncVectorEnv([make] * 3, autoreset_mode=mode))) if mode else make
    table = runner_for(env, num_envs=3).collect(40).tables["default"]
    rows = np.flatnonzero(table.trainable)
    assert table["mask"][rows, table["action"][rows, 0]].all()
    assert not table["mask"].all()


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (lambda time: [time < 2, 0], "env 0, step 2: the action mask allows nothing"),
        (lambda time: [1, 1, 1], "3 entries, but Discrete.* needs 2"),
        (lambda time: [0, -np.inf], "only 0 .* and 1"),
        (lambda time: [1, 1] if time < 1 else None, "step 1: the action mask is missing"),
        (lambda time: [1, 1] if time else None, "the info of the first reset did not"),
    ],
)
def test_a_bad_mask_is_an_error(mask, message):
    with pytest.raises(rf.EnvError, match=message):
        runner_for(lambda: Masked(spaces.Discrete(2), mask)).collect(3)


@pytest.mark.parametrize("final", [[0, 0], None])
def test_the_final_mask_may_be_empty_or_missing(final):
    run = rf.train(quick(lambda: Masked(spaces.Discrete(2), lambda time: [0, 1] if time < 3 else final), steps=64))
    assert math.isfinite(run.metrics[-1]["loss"])
    assert run.metrics[-1]["entropy"] == 0


@pytest.mark.parametrize("place", PLACES)
def test_an_actor_trained_with_masks_raises_without_one(place):
    observation = {"observation": [0, 0, 0]} if place == "observation" else [0, 0, 0]
    with pytest.raises(rf.InputError, match="action_mask"):
        policy_for(mask=place).actor().act(observation)


def test_an_actor_trained_without_masks_does_not_ignore_one():
    with pytest.raises(rf.InputError, match="trained without one"):
        policy_for().actor().act([0, 0, 0], info={"action_mask": [1, 0, 0]})


def test_each_branch_of_a_mask_is_checked_by_itself():
    actions = spaces.MultiDiscrete([3, 2])
    reader = MaskReader(AgentSpec(observation_space=spaces.Discrete(1), action_space=actions, mask="info"))
    assert reader.read((None, [0, 1])).tolist() == [1, 1, 1, 0, 1]
    with pytest.raises(SpaceViolation, match="has 2 entries"):
        reader.read(([0, 1], [1, 0, 1]))


def test_a_vector_wrappers_method_is_found():
    class OnlyLeft(gym.vector.VectorWrapper):
        def action_masks(self):
            return np.array([[True, False]] * self.num_envs)

    table = runner_for(lambda: OnlyLeft(gym.make_vec("CartPole-v1", 2))).collect(30).tables["default"]
    assert not table["action"].any()


@pytest.mark.parametrize(
    "given", [{"target": [0, 0, 1], "unit": [1, 0]}, {"target": [0, 0, 1]}], ids=["other order", "one left out"]
)
def test_a_dict_of_masks_is_rebuilt_as_the_env_gave_it(given):
    masks = spaces.Dict({key: spaces.MultiBinary(len(it)) for key, it in given.items()})
    actions = spaces.Dict([("unit", spaces.Discrete(2)), ("target", spaces.Discrete(3))])
    spec = AgentSpec.discover(
        spaces.Dict(seen=spaces.Discrete(2), action_mask=masks), actions, in_info=False, has_method=False
    )
    row = {"observation/seen": np.array(0), "mask": np.array([1, "unit" not in given, 0, 0, 1], bool)}
    assert {key: it.tolist() for key, it in spec.observation_from(row)["action_mask"].items()} == given
