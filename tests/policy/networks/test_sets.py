"""The encoders of sets, graphs and text, and pointers."""

import json
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from fastapi.testclient import TestClient
from gymnasium import spaces
from torch import nn

import reinforge as rf
from reinforge.http.messages import Limits
from reinforge.tools.deploy.server import create_app
from tests.games import Signs
from tests.item_toys import NESTED, NUMBER, BestItem, NextNode, Orders
from tests.support import command, learner_of, policy_for, quick, replayed, same_weights, stop_halfway
from tests.toys import Anything

POINTER = {"pointers": {"action": "observation"}}
PADDED = {"sets": {"jobs": "there"}, "pointers": {"action": "jobs"}}
SMALL = {"item_size": 16, "item_layers": 1, "hidden": [16]}
MIXED = spaces.Dict(roads=spaces.Graph(NUMBER, None), words=spaces.Sequence(spaces.OneOf([NUMBER, spaces.Text(3)])))
PPO = {"rollout_length": 16, "learning_rate": 3e-3, "epochs": 4, "shared_critic": True}


def sharpened(policy):
    """Random weights make the outputs differ enough to tell a wrong one."""
    for weights in policy.head.parameters():
        nn.init.normal_(weights)
    return policy


def chances(policy, observation, **more):
    return policy.actor().decide(observation, **more).probabilities["action"]


def test_a_sets_result_depends_neither_on_its_order_nor_on_the_padding_of_its_batch():
    policy = sharpened(policy_for(spaces.Sequence(NUMBER, stack=True)))
    items, many = np.array([[0.1], [0.9], [0.4]]), np.zeros((20, 1))
    alone = chances(policy, items)
    assert chances(policy, items[::-1]) == pytest.approx(alone, abs=1e-5)
    assert policy.actor(batch=2).decide((items, many)).probabilities["action"][0] == pytest.approx(alone, abs=1e-5)
    assert chances(policy, items[:2]) != pytest.approx(alone, abs=1e-3)


def test_a_pointer_follows_its_item_whatever_the_padding_holds_and_the_mask_applies_on_top():
    space = BestItem(4, padded=True).observation_space
    policy = sharpened(policy_for(space, spaces.Discrete(4), "action_mask", **PADDED))
    anything = {"info": {"action_mask": [1, 1, 1, 1]}}
    first = chances(policy, {"jobs": [[1], [2], [3], [0]], "there": [1, 1, 1, 0]}, **anything)
    moved = chances(policy, {"jobs": [[3], [1e30], [1], [2]], "there": [1, 0, 1, 1]}, **anything)
    assert first[3] == 0 and first.min() < first[:3].min() < first.max()
    assert moved == pytest.approx(first[[2, 3, 0, 1]], abs=1e-5)
    masked = {"info": {"action_mask": [0, 1, 0, 1]}}
    assert chances(policy, {"jobs": np.ones((4, 1)), "there": [1, 1, 1, 0]}, **masked).tolist() == [0, 1, 0, 0]


@pytest.mark.parametrize("choices", [2, 3, 9])
def test_the_mask_of_a_smaller_or_larger_env_sets_the_number_of_choices(choices):
    policy = policy_for(spaces.Sequence(NUMBER), spaces.Discrete(5), "action_mask", **POINTER)
    found = chances(policy, [[0], [1]], info={"action_mask": np.arange(choices) > 0})
    assert found.tolist() == [0, 1, *[0] * (choices - 2)]
    with pytest.raises(rf.InputError, match="the action mask has 1 entries"):
        chances(policy, [[0], [1]], info={"action_mask": [1]})


def test_a_padded_set_cannot_grow_without_limit():
    actor = policy_for(BestItem(4, padded=True).observation_space, spaces.Discrete(4), **PADDED).actor()
    with pytest.raises(rf.InputError, match="1,025 places for items, which is above the limit of 1,024"):
        actor.act({"jobs": np.ones((1025, 1)), "there": np.ones(1025)})


def test_dueling_values_do_not_depend_on_the_padding():
    experiment = replayed(partial(BestItem, padded=True), {"name": "dqn", "dueling": True}, network=PADDED | SMALL)
    with rf.Trainer(experiment) as trainer:
        actor = sharpened(trainer.policies["default"]).actor()
    short, long = (
        actor.decide({"jobs": np.arange(rows)[:, None] / 9, "there": np.arange(rows) < 3}).q_values["action"][:3]
        for rows in (3, 16)
    )
    assert long == pytest.approx(short, abs=1e-4)


def test_check_finds_an_env_with_collections_repeatable():
    assert command("check", "tests.item_toys:NextNode", "engine=eager").returncode == 0


def test_a_pointer_into_an_empty_set_gives_0():
    assert chances(policy_for(spaces.Sequence(NUMBER), **POINTER), ()).tolist() == [1, 0, 0]


def test_two_pointers_each_pick_from_their_own_collection():
    seen = spaces.Dict(jobs=spaces.Sequence(NUMBER), site=spaces.Graph(NUMBER, None))
    actions = spaces.Dict(job=spaces.Discrete(4), node=spaces.Discrete(3))
    for autoregressive in (False, True):
        policy = policy_for(seen, actions, pointers={"job": "jobs", "node": "site"}, autoregressive=autoregressive)
        found = policy.actor().decide({"jobs": [[0]] * 3, "site": {"nodes": [[0], [0]]}}).probabilities
        assert found["action/job"] == pytest.approx([1 / 3, 1 / 3, 1 / 3, 0])
        assert found["action/node"] == pytest.approx([0.5, 0.5, 0])


def test_renumbering_a_graphs_nodes_renumbers_the_pointer_and_the_edges_values_count():
    policy = sharpened(policy_for(spaces.Graph(NUMBER, NUMBER), **POINTER))
    first = chances(policy, ([[0.1], [0.5], [0.9]], [[0], [1]], [[0, 1], [1, 2]]))
    assert chances(policy, ([[0.9], [0.1], [0.5]], [[1], [0]], [[2, 0], [1, 2]])) == pytest.approx(
        first[[2, 0, 1]], abs=1e-5
    )
    assert chances(policy, ([[0.1], [0.5], [0.9]], [[1], [0]], [[0, 1], [1, 2]])) != pytest.approx(first, abs=1e-3)


def test_the_deepest_nesting_reaches_the_result():
    policy, cart = sharpened(policy_for(NESTED, **SMALL)), {"goods": ["tea"], "pay": (0, [0.5])}
    rest = {"clock": [0], "roads": [{"nodes": [1]}]}
    first = chances(policy, {"carts": [cart]} | rest)
    for change in ({"goods": ["eat"]}, {"pay": (0, [1])}, {"pay": (1, "x")}):
        assert chances(policy, {"carts": [cart | change]} | rest) != pytest.approx(first, abs=1e-6)


def test_a_texts_result_does_not_depend_on_the_longer_texts_in_its_batch():
    policy = sharpened(policy_for(spaces.Text(50)))
    together = policy.actor(batch=2).decide(("12345678", "a" * 40)).probabilities["action"]
    assert together[0] == pytest.approx(chances(policy, "12345678"), abs=1e-5)


def test_statistics_are_shared_by_the_items_and_leave_out_the_padding():
    with rf.Trainer(quick(partial(BestItem, padded=True), network=PADDED | SMALL, engine="eager")) as trainer:
        trainer.iterate()
    statistics = trainer.policies["default"].connectors.connectors[0].statistics["observation/jobs"]
    assert statistics.mean.shape == (1,) and 0.35 < statistics.mean < 0.6


@pytest.mark.parametrize(("padded", "network"), [(False, POINTER), (True, PADDED)], ids=["sequence", "padded"])
def test_ppo_learns_the_best_of_8_items_and_then_finds_the_best_of_16(padded, network):
    settings = {"algorithm": PPO, "network": network | SMALL, "steps": 1500, "engine": "captured"}
    run = rf.train(BestItem, env_args={"padded": padded}, **settings)
    larger = BestItem(16, 12, padded)
    assert run.evaluate(50, env=lambda **_: BestItem(16, 12, padded)).mean_return > 0.9
    actor = rf.load(run.path).actor()
    assert np.mean([larger.is_right(actor.act(larger.reset(seed=it)[0])) for it in range(20)]) >= 0.9


@pytest.mark.parametrize("algorithm", ["dqn", "rainbow"])
def test_q_learning_points_at_the_best_item(algorithm):
    own = {"name": algorithm, "warmup_steps": 100, "minibatch_size": 32, "learning_rate": 3e-3}
    run = rf.train(BestItem, algorithm=own, network=POINTER | SMALL, steps=1200, engine="captured")
    assert run.evaluate(50).mean_return > 0.9


def test_ppo_finds_a_node_that_only_the_edges_tell_from_the_others():
    run = rf.train(NextNode, algorithm=PPO, network=POINTER | SMALL, steps=2000, engine="captured")
    assert run.evaluate(50).mean_return > 0.95


def test_ppo_follows_an_order_whose_meaning_depends_on_the_order_of_its_words():
    run = rf.train(Orders, algorithm=PPO, network={"item_size": 16}, steps=4000, engine="captured")
    assert run.evaluate(50).mean_return > 0.95


def test_sizes_share_tapes_and_replay_stores_each_row_at_its_own_size():
    with rf.Trainer(replayed(partial(BestItem, 40), network=POINTER | SMALL, engine="captured")) as trainer:
        trainer.train()
        acting = trainer._loop.stages.collector.runner.router.players["default"]._act.positional
        assert 1 < len(acting._captures) <= len([8, 12, 16, 24, 32, 48])
        stored = learner_of(trainer).replay.samples.table["observation/items"]
    assert len({it.nbytes for it in stored}) > 10 and min(it.nbytes for it in stored) <= 4 * 4


@pytest.mark.parametrize(
    "experiment",
    [
        partial(quick, network=SMALL | {"memory": "gru", "window": 4}, connectors=["previous_action"], steps=64),
        partial(replayed, network=SMALL | {"memory": "gru", "window": 4}, steps=96),
    ],
    ids=["ppo", "dqn"],
)
def test_nested_collections_train_with_memory_and_resume_exactly(experiment):
    experiment = partial(experiment, partial(Anything, MIXED, mask="action_mask"), engine="eager")
    whole = rf.train(experiment())
    resumed = rf.resume(stop_halfway(experiment()), env=experiment().env)
    assert same_weights(rf.load(whole.path), rf.load(resumed.path))


@pytest.mark.slow
def test_collections_and_pointers_are_exported_served_recorded_and_cloned():
    env = partial(Anything, MIXED, spaces.Discrete(10))
    run = rf.train(quick(env, network=SMALL | {"pointers": {"action": "roads"}}, steps=32, engine="eager"))
    rf.export(run.path, "policy.onnx")
    observation, policy = env().reset(seed=1)[0], sharpened(rf.load(run.path))
    client = TestClient(create_app(policy, Limits(10**6, 1, 1)), base_url="http://localhost")
    body = json.dumps({"observation": observation}, default=lambda it: it.tolist())
    answer = client.post("/act", content=body, headers={"content-type": "application/json"})
    assert answer.json() == {"action": policy.actor().act(observation)}
    (data,) = run.record("data", 2)
    assert command("check", f"dataset={data}", "engine=eager").returncode == 0
    cloned = rf.train(algorithm="bc", dataset=data, network=SMALL, steps=1, engine="eager")
    assert rf.load(cloned.path).spec.agent.observation_space == MIXED


@pytest.mark.slow
def test_workers_give_the_same_weights_as_one_process():
    alone, helped = (rf.train(quick(NextNode, network=POINTER | SMALL, steps=96, workers=it)) for it in (0, 2))
    assert same_weights(rf.load(alone.path), rf.load(helped.path))


class Chatter(Signs):
    observations = spaces.Dict(Signs.observations.spaces | {"heard": spaces.Sequence(spaces.Text(5))})

    def observe(self):
        return {agent: it | {"heard": agent.split("_")[: self.time]} for agent, it in super().observe().items()}


@pytest.mark.parametrize(
    "experiment", [partial(quick, algorithm={"central_critic": True}), partial(replayed, algorithm="qmix")]
)
def test_a_team_whose_state_is_made_of_collections_resumes_exactly(experiment):
    experiment = partial(experiment, Chatter, network=SMALL, steps=64, engine="eager")
    assert same_weights(rf.load(rf.train(experiment()).path), rf.load(rf.resume(stop_halfway(experiment())).path))


def test_a_script_gets_collections_as_the_env_gave_them():
    heard, policies = set(), {"scout_1": {"script": lambda it: heard.add(it["heard"]) or 1}, "scout_2": "random"}
    rf.train(quick(Chatter, policies=policies, steps=32, engine="eager"))
    assert heard == {(), ("scout",), ("scout", "1")}


def test_a_vector_env_gives_its_collections_as_tuples():
    env = partial(gym.vector.SyncVectorEnv, [Orders] * 2)
    run = rf.train(quick(lambda: gym.wrappers.vector.RecordEpisodeStatistics(env()), steps=32, engine="eager"))
    assert run.metrics[-1]["episode_length"] == 1


def test_a_users_encoder_gets_a_collection_as_its_padded_leaves():
    class Words(nn.Module):
        def forward(self, observation):
            seen.append({key: (tuple(it.shape), it.dtype) for key, it in observation["jobs"].items()})
            return observation["order"]["bytes"].float().sum(1, keepdim=True)

    seen, space = [], spaces.Dict(jobs=spaces.Sequence(NUMBER), order=spaces.Text(9))
    policy_for(space, encoder=Words).actor().act({"jobs": [[0.5]], "order": "go"})
    assert seen[-1] == {"exists": ((1, 8), torch.bool), "items": ((1, 8, 1), torch.float32)}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"network": {"sets": ["job"]}}, "network.sets: the observation has no key 'job'.*Did you mean 'jobs'"),
        ({"network": {"sets": {"jobs": "jobs"}}}, "should have a flag for each of the 8 items"),
        ({"network": {"sets": ["there"]}}, "should be a Box with one row for each item"),
        ({"network": {"pointers": {"action": "jobs"}}}, "a Box that is listed in network.sets"),
        ({"network": PADDED, "env_args": {"padded": True, "choices": 9}}, "has 9 choices, but 'jobs' has 8 items"),
        ({"network": PADDED, "algorithm": "sac"}, "the critic of SAC cannot value items"),
        ({"network": PADDED, "connectors": ["frame_stack"]}, "frame_stack cannot stack observation/jobs"),
        ({"network": {"item_size": 8}}, "network.item_size: applies only with a set"),
    ],
)
def test_settings_that_cannot_work_are_refused_at_the_start(settings, message):
    with pytest.raises(rf.SettingsError, match=message):
        rf.Trainer(rf.Experiment(env=BestItem, **{"env_args": {"padded": True}} | settings))


def test_more_items_than_a_pointer_can_reach_stop_the_run():
    with pytest.raises(rf.EnvError, match="has 8 items, but the action that points at them has only 4 choices"):
        rf.train(quick(partial(BestItem, 8, 8, choices=4), network=POINTER))
