"""`Actor.decide`, and actors for a batch."""

import math
import shutil

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import reinforge as rf
from tests.storage.test_stored_runs import STORED
from tests.support import policy_for, quick, replayed
from tests.toys import Anything, Counter, Recall

SEEN = np.zeros(3, np.float32)


def with_outputs(values, **settings):
    policy = policy_for(**settings)
    policy.head.output.weight.data.zero_(), policy.head.output.bias.data.copy_(torch.tensor(values))
    return policy


def test_probabilities_respect_the_mask_and_the_start_of_the_space():
    policy = with_outputs([0, 9, math.log(3)], actions=spaces.Discrete(3, start=5), mask="action_mask")
    decision = policy.actor().decide(SEEN, info={"action_mask": [1, 0, 1]})
    assert (decision.action, decision.q_values, decision.value) == (7, None, None)
    assert decision.probabilities["action"] == pytest.approx([0.25, 0, 0.75])
    assert decision.log_prob == pytest.approx(math.log(0.75))


def test_a_density_is_in_the_envs_units_and_each_discrete_leaf_has_its_probabilities():
    actions = spaces.Dict(push=spaces.Box(0, 8, (1,)), pick=spaces.MultiDiscrete([2, 3]))
    decision = with_outputs([0.0] * 6, actions=actions).actor().decide(SEEN)
    assert list(decision.probabilities) == ["action/pick"]
    assert decision.probabilities["action/pick"] == pytest.approx(np.array([[1 / 2, 1 / 2, 0], [1 / 3] * 3]))
    assert decision.log_prob == pytest.approx(-math.log(6 * 4 * math.sqrt(2 * math.pi)))


def test_an_element_with_equal_bounds_adds_nothing_to_a_squashed_density():
    actions = spaces.Box(np.float32([0, 5]), np.float32([8, 5]))
    decision = with_outputs([0.0, 2.0, 0.0, -1.0], actions=actions, algorithm="sac").actor().decide(SEEN)
    assert decision.action.tolist() == [4, 5]
    assert decision.log_prob == pytest.approx(-math.log(4 * math.sqrt(2 * math.pi)))


def test_a_batch_keeps_the_mask_of_a_key_that_starts_with_an_underscore():
    policy = with_outputs([9.0, 0.0, 0.0], actions=spaces.Dict(_pick=spaces.Discrete(3)), mask="action_mask")
    # A vector env adds the second entry, which says that each env gave the first.
    masks = {"_pick": np.array([[0, 0, 1], [0, 1, 0]]), "__pick": np.array([True, True])}
    action = policy.actor(batch=2).act(np.stack([SEEN] * 2), info={"action_mask": masks})
    assert action["_pick"].tolist() == [2, 1]


def test_q_values_are_in_the_envs_reward_units():
    connectors = [{"name": "scale_reward", "factor": 0.1}]
    policy = with_outputs([1.0, 9.0, 2.0], mask="action_mask", algorithm="dqn", connectors=connectors)
    info = {"action_mask": [1, 0, 1]}
    decision = policy.actor().decide(SEEN, info=info)
    assert (decision.action, decision.log_prob, decision.probabilities, decision.value) == (2, 0, None, 20)
    assert decision.q_values["action"].tolist() == [10, -math.inf, 20]
    actor = policy.actor(explore=True, seed=0)
    found = {(it.action, round(math.exp(it.log_prob), 4)) for it in (actor.decide(SEEN, info=info) for _ in range(200))}
    assert found == {(2, 0.975), (0, 0.025)}


class Wage(Counter):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, 100.0, *rest


BOX = {"action_space": spaces.Box(-1, 1, (1,))}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "network"),
    [
        ({"name": "ppo", "normalize_values": True}, {"memory": "gru", "window": 3}),
        ({"name": "ppo", "shared_critic": True}, {}),
        (
            {"name": "td3", "scale_rewards": True, "tau": 0.1, "warmup_steps": 32, "minibatch_size": 32},
            {"hidden": [32]},
        ),
    ],
    ids=["recurrent", "shared", "td3"],
)
def test_the_value_is_the_discounted_return_in_the_envs_units(algorithm, network):
    algorithm = algorithm | {"gamma": 0.5, "learning_rate": 5e-3, "rollout_length": 16}
    settings = {"env": lambda: Wage(**BOX), "num_envs": 2, "steps": 960, "evaluation": {"episodes": 1}}
    with rf.Trainer(rf.Experiment(algorithm=algorithm, network=network, **settings)) as trainer:
        live = trainer.policies["default"].actor()
        live.decide([0]), live.reset()
        trainer.train()
    for actor in (live, rf.load(trainer.run_dir, checkpoint="best").actor()):
        assert [actor.decide([time]).value for time in range(3)] == pytest.approx([175, 150, 100], rel=0.08)


@pytest.mark.parametrize("make", [quick, lambda env, **it: replayed(env, "sac", **it)], ids=["ppo", "sac"])
def test_act_and_decide_move_the_memory_on_alike(make):
    policy = rf.train(make("CartPole-v1", network={"memory": "lstm"}, steps=64)).policy()
    first, second, third = policy.actor(), policy.actor(), policy.actor()
    seen = np.random.default_rng(0).normal(size=(3, 4))
    assert [first.act(it) for it in seen[:2]] == [second.decide(it).action for it in seen[:2]]
    third.state = {name: it for name, it in first.state.items() if name != "critic_memory"}
    one, two, three = (it.decide(seen[2]) for it in (first, second, third))
    assert (one.value, one.log_prob) == (two.value, two.log_prob)
    assert (three.value, three.log_prob) == (None, one.log_prob)
    third.reset()
    assert third.decide(seen[0]).value == policy.actor().decide(seen[0]).value != None  # noqa: E711


def test_there_is_no_value_if_the_critic_needs_more_than_the_actor_has():
    box = spaces.Box(-1, 1, (3,))
    hidden = rf.train(quick(lambda: Anything(spaces.Dict(policy=box, critic=box)), steps=32)).policy()
    assert hidden.actor().decide({"policy": SEEN}).value is None
    run = rf.train(replayed("Pendulum-v1", "sac", {"critic": {"encoder": "torch.nn:Flatten"}}, steps=48))
    assert rf.load(run.path).actor().decide(SEEN).value is None
    assert isinstance(rf.load(run.path, trust_code=True).actor().decide(SEEN).value, float)


@pytest.mark.parametrize("name", ["ppo-lstm", "sac-replay", "dqn-prioritized"])
def test_a_checkpoint_of_the_first_release_gives_what_it_holds(name):
    run = rf.Run(shutil.copytree(STORED / "format-1" / name, "run"))
    seen = run.make_env().reset(seed=0)[0]
    decision = run.policy().actor().decide(seen)
    assert np.array_equal(decision.action, run.policy().actor().act(seen))
    assert math.isfinite(decision.value + decision.log_prob)


def test_a_batch_acts_as_its_agents_would_alone_and_resets_those_that_end():
    connectors = ["previous_action", "previous_reward"]
    policy = rf.train(quick(Recall, network={"memory": "gru"}, connectors=connectors, steps=64)).policy()
    envs = gym.vector.SyncVectorEnv([lambda it=it: Recall(it) for it in (1, 2, 3)], autoreset_mode="SameStep")
    batch, singles = policy.actor(batch=3), [policy.actor() for _ in range(3)]
    (seen, info), reward = envs.reset(seed=0), None
    for _ in range(6):
        decision = batch.decide(seen, reward, info)
        for row, actor in enumerate(singles):
            own = {key: it[row] for key, it in seen.items()}, None if reward is None else reward[row]
            alone = actor.decide(*own, {"action_mask": info["action_mask"][row]})
            assert decision.action[row] == alone.action
            assert decision.value[row] == pytest.approx(alone.value, abs=1e-4)
            assert decision.probabilities["action"][row] == pytest.approx(alone.probabilities["action"], abs=1e-5)
        seen, reward, over, _, info = envs.step(decision.action)
        batch.reset(over)
        for row in np.flatnonzero(over):
            singles[row].reset()
    state, twin = batch.state, policy.actor(batch=3)
    twin.state = state
    twin.reset([0])
    assert twin.state["has_acted"].tolist() == [False, False, True]
    assert np.array_equal(twin.state["memory"][2], state["memory"][2])


def test_a_batch_names_what_does_not_fit():
    policy = policy_for(mask="action_mask")
    actor, masks = policy.actor(batch=2), {"action_mask": np.array([[1, 1, 1], [0, 0, 0]])}
    with pytest.raises(rf.InputError, match=r"has shape \(3,\), but its space declares \(2, 3\)"):
        actor.act(SEEN, info=masks)
    with pytest.raises(rf.InputError, match="row 1: the action mask allows nothing"):
        actor.act([SEEN, SEEN], info=masks)
    with pytest.raises(rf.InputError, match="indices or flags for 2 agents"):
        actor.reset([2])
    with pytest.raises(rf.InputError, match="batch should be the number of agents"):
        policy.actor(batch=0)
