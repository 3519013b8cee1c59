"""MAT, and PPO's joint ratio."""

import numpy as np
import onnx
import pytest
import torch
from fastapi.testclient import TestClient
from gymnasium import spaces
from pettingzoo import ParallelEnv

import reinforge as rf
from reinforge.algorithms.ppo import team_sums
from reinforge.http.messages import Limits
from reinforge.learner.team_batches import by_team
from reinforge.tools.deploy.server import create_app
from tests.games import Comings, Signs, Spaces, Turns
from tests.support import quick, same_weights, stop_halfway, table_of

FAST = {"rollout_length": 16, "learning_rate": 3e-3, "epochs": 4, "minibatch_size": 128}
MAT = {"name": "mat"}


class Relay(Spaces, ParallelEnv):
    """Pays for naming the bit that the first living agent sees. One may die after the first of two steps."""

    possible_agents = ["runner_0", "runner_1", "runner_2"]
    observations = spaces.Discrete(2)

    def deal(self):
        self.bits = {agent: int(self.random.integers(2)) for agent in self.agents}
        return self.bits

    def reset(self, seed=None, options=None):
        self.random, self.agents, self.time = np.random.default_rng(seed), list(self.possible_agents), 0
        return self.deal(), {}

    def step(self, actions):
        assert set(actions) == set(self.agents)
        rewards = {agent: float(actions[agent] == self.bits[self.agents[0]]) / len(actions) for agent in actions}
        self.time, unlucky = self.time + 1, self.random.integers(4)
        ended = {agent: self.time == 2 or index == unlucky for index, agent in enumerate(self.agents)}
        observations, self.agents = self.deal(), [agent for agent in self.agents if not ended[agent]]
        return observations, rewards, ended, {}, {}


class Agree(Spaces, ParallelEnv):
    """One step, which pays if both name the same of three numbers."""

    possible_agents = ["twin_0", "twin_1"]
    observations, actions = spaces.Discrete(1), spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return dict.fromkeys(self.agents, 0), {}

    def step(self, actions):
        self.agents, reward = [], float(len(set(actions.values())) == 1)
        return dict.fromkeys(actions, 0), dict.fromkeys(actions, reward), dict.fromkeys(actions, True), {}, {}


@pytest.mark.parametrize("length", [1, 2])
def test_a_team_sum_covers_the_agents_that_acted_in_the_same_step_of_the_same_game(length):
    rows = [(0, 0, 0), (1, 0, 0), (2, 1, 0), (0, 0, 1), (1, 0, 1), (3, 0, 1), (2, 1, 1), (0, 0, 2), (3, 0, 2)]
    stream, game, tick = zip(*rows, strict=True)
    table = table_of(stream, game=game, tick=tick, last=[False] * 9, number=10.0 ** np.arange(9))
    (minibatch,) = by_team(table, table.trainable, length, None)(table, ["number"], 64, np.arange)
    minibatch = {name: torch.tensor(it) for name, it in minibatch.items()}
    sums, valid = team_sums(minibatch["number"], minibatch), minibatch["valid"]
    found = dict(zip(minibatch["number"][valid].tolist(), sums[valid].tolist(), strict=True))
    assert found == {1: 11, 10: 11, 100: 100, 1000: 101_000, 100_000: 101_000}


def test_the_joint_ratio_is_the_product_of_the_teams_ratios_and_has_their_mean_advantage():
    with rf.Trainer(quick(Agree, {"joint_ratio": True, "clip_range": 0.5})) as trainer:
        learner = trainer._loop.stages.updater.learners["twin"]
    minibatch = {
        "observation": torch.zeros(1, 4, dtype=torch.int64),
        "action": torch.zeros(1, 4, 1, dtype=torch.int64),
        "valid": torch.ones(1, 4, dtype=torch.bool),
        "team": torch.tensor([[0, 0, 1, 1]]),
        "advantage": torch.tensor([[1.0, 3, 4, 4]]),
    } | dict.fromkeys(["value", "target"], torch.zeros(1, 4))
    present = learner.objective.evaluate(minibatch)[0].log_prob(minibatch)
    minibatch["log_prob"] = present - torch.tensor([[1.1, 1.2, 1.3, 1.4]]).log()
    learner.objective.clip_range.fill_(0.5)
    assert learner.objective.loss(minibatch)[1]["policy_loss"].item() == pytest.approx(-(1.32 * 2 + 1.5 * 4) / 2)


def test_the_joint_ratio_learns_with_memory_and_masks():
    algorithm = FAST | {"joint_ratio": True, "central_critic": True, "learning_rate": {"start": 3e-3, "end": 0}}
    run = rf.train(Signs, algorithm=algorithm, network={"memory": "gru", "window": 4}, steps=3500, engine="captured")
    assert run.evaluate(30).mean_return > 2.7


@pytest.mark.parametrize(
    ("env", "algorithm"), [(Relay, MAT), (Comings, {"joint_ratio": True}), (Turns, {"joint_ratio": True})]
)
def test_the_ratio_starts_at_1_although_agents_come_and_go_and_the_run_resumes_exactly(env, algorithm):
    own = algorithm | {"epochs": 1, "minibatch_size": 1024, "learning_rate": 0.01}
    experiment = quick(env, own, steps=128, policies={"all": {"agents": "*"}}, engine="eager")
    whole = rf.train(experiment)
    # In a game of turns, later rollouts finish moves that the previous policy chose.
    assert max(row["kl"] for row in whole.metrics[: 1 if env is Turns else None]) == pytest.approx(0, abs=1e-6)
    assert same_weights(whole.policy(), rf.resume(stop_halfway(experiment)).policy())


def test_mat_reads_what_only_a_teammate_sees_and_is_deployed_as_a_team():
    run = rf.train(Relay, algorithm=FAST | MAT, network={"hidden": [32]}, steps=3000, engine="captured")
    assert run.evaluate(50).mean_return > 1.95
    policy, seen = rf.load(run.path), {"runner_2": 0, "runner_1": 1}
    decision = policy.actor().decide(seen)
    assert decision.action == {"runner_2": 1, "runner_1": 1} and decision.value.keys() == seen.keys()
    assert decision.log_prob["runner_2"] == pytest.approx(
        np.log(decision.probabilities["action"]["runner_2"][1]), abs=1e-5
    )
    client = TestClient(create_app(policy, Limits(10**6, 1, 1)), base_url="http://localhost")
    assert client.post("/act", json={"observation": seen}).json() == {"action": decision.action}
    assert "Did you mean" in client.post("/act", json={"observation": {"runner_9": 0}}).json()["detail"]
    with pytest.raises(rf.InputError, match="this team acts together, so pass a dict"):
        policy.actor().act(0)


class Pickers(Agree):
    """One step, in which both pick from the same list."""

    observations = spaces.Sequence(spaces.Box(0, 1, (1,)), stack=True)

    def reset(self, seed=None, options=None):
        return dict.fromkeys(super().reset()[0], np.random.default_rng(seed).random((3, 1), np.float32)), {}

    def step(self, actions):
        return dict.fromkeys(actions, np.zeros((0, 1), np.float32)), *super().step(actions)[1:]


def test_a_teams_pointers_follow_their_items_in_a_longer_list():
    policy = rf.train(quick(Pickers, MAT, network={"pointers": {"action": "observation"}}, steps=32)).policy()
    for weights in [*policy.head.parameters(), *policy.team.embed.parameters()]:
        torch.nn.init.normal_(weights)
    items = np.linspace(0, 1, 7)[:, None]
    first, flipped = (
        policy.actor().decide({"twin_0": it, "twin_1": it}).probabilities["action"]["twin_1"]
        for it in (items, items[::-1])
    )
    assert len(first) == 7 and flipped[::-1] == pytest.approx(first, abs=1e-4)


@pytest.mark.slow
def test_mat_is_exported_with_its_masks():
    rf.export(rf.train(quick(Signs, MAT, steps=32, engine="eager")).path, "team.onnx", trust_code=True)

    assert [it.name for it in onnx.load("team.onnx").graph.input][-2:] == ["action_mask", "present"]


def test_a_later_member_follows_the_random_choice_of_an_earlier_one():
    run = rf.train(Agree, algorithm=FAST | MAT | {"entropy_coef": 0.7}, network={"hidden": [32]}, steps=2500)
    actor = rf.load(run.path).actor(explore=True, seed=0)
    pairs = [tuple(actor.act({"twin_0": 0, "twin_1": 0}).values()) for _ in range(200)]
    assert min(pairs.count((it, it)) for it in range(3)) > 200 / 6


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("CartPole-v1", {"algorithm": "mat"}, "MAT needs several agents"),
        ("CartPole-v1", {"algorithm": {"joint_ratio": True}}, "PPO needs several agents"),
        (Agree, {"algorithm": "mat", "network": {"memory": "gru"}}, "MAT takes none"),
        (Agree, {"algorithm": MAT | {"central_critic": True}}, "does not apply to MAT"),
        (Agree, {"algorithm": "mat", "self_play": True}, "would take opponents for one team"),
        (Turns, {"algorithm": "mat", "policies": {"all": {"agents": "*"}}}, "but these take turns"),
    ],
)
def test_what_a_team_cannot_do_is_refused(env, settings, message):
    with pytest.raises(rf.SettingsError, match=message):
        rf.train(env, steps=8, **settings)
