"""The server's log, its batching of concurrent requests, and reloading."""

import asyncio
import shutil
import sqlite3
import subprocess
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from unittest import mock

import httpx
import numpy as np
import pytest
from fastapi.testclient import TestClient
from gymnasium import spaces
from torch import nn

import reinforge as rf
from reinforge.capture import Noise
from reinforge.data.datasets.decision_log import DecisionLog, read_decision_logs
from reinforge.http.messages import Limits
from reinforge.storage.loading import load_named
from reinforge.tools.deploy.server import create_app
from reinforge.training.dataset import in_units_of
from reinforge.training.estimation.estimate import estimate_return
from reinforge.training.estimation.steps import follow
from tests.support import COMMAND, command, policy_for, quick

NUMBER, LIMITS = spaces.Box(-99, 99, (1,)), Limits(10**6, 99, 99)


def logging_client(policy, explore=True):
    # A server's actions are otherwise unpredictable.
    with mock.patch.object(policy, "new_noise", partial(policy.new_noise, 0)):
        app = create_app(policy, LIMITS, None, explore, DecisionLog(Path("log.sqlite"), policy.spec.agent), "shop/7")
    return TestClient(app, "http://127.0.0.1")


def test_late_rewards_reach_their_decisions_after_a_restart_and_only_known_outcomes_are_learned_from():
    policy = policy_for(NUMBER, spaces.Discrete(3), "action_mask")
    client = logging_client(policy)
    whole, gap = (client.post("/episodes").json() for _ in range(2))
    steps = [(1, whole, None), (11, gap, None), (2, whole, 10), (12, gap, 110), (13, gap, None), (21, {}, None)]
    answers = [
        client.post("/act", json={"observation": [seen], "action_mask": [1, 0, 1], "reward": reward} | episode).json()
        for seen, episode, reward in steps
    ]
    client, ids = logging_client(policy), [it["decision"] for it in answers]
    late = [{"decision": ids[2], "reward": 20, "terminated": True}, {"decision": ids[5], "reward": 210}]
    assert [client.post("/rewards", json=late).status_code for _ in range(2)] == [204, 204]
    refused = client.post("/rewards", json=[{"decision": ids[3], "reward": 1}, {"decision": "made-up", "reward": 1}])
    assert refused.status_code == 404 and "no decision 'made-up'" in refused.text

    told = []
    table = read_decision_logs(["log.sqlite"], lambda _, it: told.append(it), "skip").table
    rows = np.flatnonzero(table.trainable)
    assert table["observation"][rows, 0].tolist() == [1, 2, 11, 21] and "2 of 6 decisions are left out" in told[0]
    assert table["reward"][table["next"][rows]].tolist() == [10, 20, 110, 210]
    assert table["terminated"][table["next"][rows]].tolist() == [False, True, False, True]
    assert table["action"][rows].tolist() == [answers[it]["action"] for it in (0, 2, 1, 5)]
    assert table["probability"] == pytest.approx(0.5, abs=0.02) and not table["mask"][:, 1].any()
    with closing(sqlite3.connect("log.sqlite")) as database:
        assert database.execute("SELECT DISTINCT version FROM decisions").fetchall() == [("shop/7",)]
    with pytest.raises(rf.DatasetError, match="the log of another kind of policy"):
        logging_client(policy_for(NUMBER, spaces.Discrete(4)))


@pytest.mark.slow
def test_a_policy_from_a_table_is_served_by_name_and_its_log_trains_and_judges_a_better_one():
    rows = [f"{at},{'wet' if at % 2 else 'dry'},{'coat' if at % 4 < 2 else 'hat'},0,1" for at in range(40)]
    Path("first.csv").write_text("\n".join(["episode,obs_sky,action,reward,terminated", *rows]))
    first = rf.train(dataset="first.csv", algorithm="bc", steps=20, network={"hidden": [16]}, engine="eager")
    client, skies = logging_client(first.policy()), ["wet", "dry"] * 200
    answers = client.post("/act/batch", json=[{"observation": {"obs_sky": it}} for it in skies]).json()
    right = [(sky == "wet") == (it["action"] == "coat") for sky, it in zip(skies, answers, strict=True)]
    rewards = [{"decision": it["decision"], "reward": int(own)} for it, own in zip(answers, right, strict=True)]
    assert client.post("/rewards", json=rewards).status_code == 204
    words = "--algorithm", "marwil", "algorithm.learning_rate=0.01", f"init_from={first.path}", "--steps", "100"
    assert command("train", "log.sqlite", "dataset.validation=0.6", *words, "--run-dir", "second").returncode == 0
    assert [rf.load("second").actor().act({"obs_sky": it}) for it in skies[:2]] == ["coat", "hat"]
    found = rf.estimate("second")
    assert (found.method, found.value) == ("doubly_robust", pytest.approx(1, abs=0.01))
    assert found.logged == pytest.approx(np.mean(right), abs=0.06)


@pytest.mark.parametrize("in_episodes", [False, True])
def test_rewards_that_mostly_never_come_need_to_be_given_a_meaning(in_episodes):
    run = rf.train(quick(steps=32, engine="eager"))
    client = logging_client(run.policy(), explore=False)
    episodes = [client.post("/episodes").json() if in_episodes else {} for _ in range(90)]
    answers = client.post("/act/batch", json=[{"observation": [0] * 4} | episode for episode in episodes]).json()
    clicks = [{"decision": answer["decision"], "reward": 1, "terminated": True} for answer in answers[:9]]
    assert client.post("/rewards", json=clicks).is_success
    for use in (partial(rf.estimate, run.path), partial(rf.train, algorithm="iql")):
        with pytest.raises(rf.DatasetError, match=r"81 of 90 decisions have no reward.*dataset\.missing_reward=0"):
            use(dataset="log.sqlite")
    found = rf.estimate(run.path, {"path": "log.sqlite", "missing_reward": 0})
    assert (found.logged, found.value) == (pytest.approx(0.1), pytest.approx(0.1, abs=0.03))
    found = rf.estimate(run.path, {"path": "log.sqlite", "missing_reward": "skip"})
    assert found.logged == 1 and "81 of 90 decisions are left out" in found.warnings[0]


def test_the_last_decision_of_an_episode_without_an_end_is_learned_from_once_it_is_given_a_meaning():
    client = logging_client(policy_for(NUMBER, spaces.Discrete(2)))
    for seen, score in [(10, 5), (20, None)]:
        episode = client.post("/episodes").json()
        client.post("/act", json={"observation": [seen]} | episode)
        last = client.post("/act", json={"observation": [seen + 1], "reward": 1} | episode).json()
        if score:
            client.post("/rewards", json=[{"decision": last["decision"], "reward": score}])
    with pytest.raises(rf.DatasetError, match=r"71% of the reward cannot be learned from.*missing_reward=0"):
        read_decision_logs(["log.sqlite"], lambda *_: None)
    table = read_decision_logs(["log.sqlite"], pytest.fail, -3).table
    rows = np.flatnonzero(table.trainable)
    assert table["observation"][rows, 0].tolist() == [10, 11, 20, 21]
    assert table["reward"][table["next"][rows]].tolist() == [1, 5, 1, -3]
    assert table["terminated"][table["next"][rows]].tolist() == [False, True, False, True]


def test_a_last_reward_closes_its_episode():
    client = logging_client(policy_for(NUMBER, spaces.Discrete(2)))
    steps = [client.post("/episodes").json() | {"observation": [0]} for _ in range(2)]
    ended, going = ({"decision": it["decision"], "reward": 1} for it in client.post("/act/batch", json=steps).json())
    assert client.post("/rewards", json=[ended | {"terminated": True}, going]).is_success
    assert [client.post("/act", json=step).status_code for step in steps] == [404, 200]
    assert client.delete(f"/episodes/{steps[0]['episode']}").status_code == 204


def test_a_log_is_not_read_together_with_an_earlier_copy_of_itself():
    client = logging_client(policy_for(NUMBER, spaces.Discrete(2)))
    client.post("/act", json={"observation": [0]})
    with closing(sqlite3.connect("log.sqlite")) as database, closing(sqlite3.connect("monday.sqlite")) as copy:
        database.backup(copy)
    client.post("/act", json={"observation": [1]})
    with pytest.raises(rf.DatasetError, match=r"monday\.sqlite and log\.sqlite hold the same decisions"):
        read_decision_logs(["monday.sqlite", "log.sqlite"], pytest.fail, 0)


def test_a_reward_that_no_decision_can_get_is_refused():
    client = logging_client(policy_for(NUMBER, spaces.Discrete(2)))
    step = {"observation": [0]} | client.post("/episodes").json()
    for refused in ({"observation": [0], "reward": 0}, step | {"reward": 5}):
        answer = client.post("/act", json=refused)
        assert (answer.status_code, "Send it to POST /rewards" in answer.text) == (422, True)
    first = client.post("/act", json=step | {"reward": 0}).json()["decision"]
    assert client.post("/act", json=step).is_success
    answer = client.post("/rewards", json=[{"decision": first, "reward": 1, "terminated": True}])
    assert (answer.status_code, "which went on" in answer.text) == (422, True)


@pytest.mark.slow
def test_a_terminated_server_leaves_all_rows_in_the_file_itself_even_while_it_is_read():
    run = rf.train(quick(steps=32, engine="eager"))
    words = [*COMMAND, "serve", str(run.path), "--log", "log.sqlite", "--port", "0"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as server, ExitStack() as readers:
        try:
            address = server.stdout.readline().strip()
            steps = [{"observation": [0] * 4}] * 100
            assert httpx.post(f"{address}/act/batch", json=steps, trust_env=False, timeout=60).is_success
            readers.enter_context(closing(sqlite3.connect("log.sqlite"))).execute("SELECT * FROM about").fetchall()
        finally:
            server.terminate()
        assert server.wait(60) == 0
        shutil.copy("log.sqlite", "copy.sqlite")
    with closing(sqlite3.connect("copy.sqlite")) as database:
        assert database.execute("SELECT count(*) FROM decisions").fetchone() == (100,)


def test_concurrent_requests_share_a_pass_and_get_what_each_would_alone():
    policy, sizes = policy_for(NUMBER, NUMBER, memory="gru"), []
    nn.init.normal_(policy.head.output.weight, std=0.1)
    actors = [policy.actor() for _ in range(4)]
    expected = [actors[it % 4].act([it]).item() for it in range(5)]
    policy.head.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))

    async def play():
        transport = httpx.ASGITransport(create_app(policy, LIMITS))
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
            episodes = [(await client.post("/episodes")).json() for _ in range(5)]
            steps = [{"observation": [it]} | episodes[it % 4] for it in range(5)] + [{"observation": []} | episodes[4]]
            return await asyncio.gather(*(client.post("/act", json=it) for it in steps))

    *answers, refused = asyncio.run(play())
    assert [it.json()["action"][0] for it in answers] == pytest.approx(expected, abs=1e-3)
    assert (sizes, refused.status_code) == ([4, 1], 422)


def test_a_reload_serves_new_episodes_with_the_newer_policy_and_survives_a_damaged_one():
    with rf.Trainer(quick(run_dir="pole", engine="eager")) as trainer:

        def prefer(action):
            trainer.iterate()
            trainer.policies["default"].head.output.bias.data[action] = 100 * (action + 1)
            return trainer.save()

        prefer(0)
        load = partial(load_named, Path("pole"), None, "latest", False)
        policy, version = load()
        client = TestClient(create_app(policy, LIMITS, version=version, load=load), "http://127.0.0.1")
        old, step = client.post("/episodes").json(), {"observation": [0, 0, 0, 0]}
        newer = prefer(1)
    assert client.get("/health").json() == {"version": "pole/32", "episodes": 1}
    assert client.post("/reload").json() == {"version": "pole/64"}
    (newer / "policies.json").write_text("{}")
    assert client.post("/reload").status_code == 409
    assert client.post("/act/batch", json=[step | old, step]).json() == [{"action": 0}, {"action": 1}]
    assert client.post("/rewards", json=[]).status_code == 409


def test_a_step_that_is_sent_again_is_logged_once_and_a_last_step_closes_its_episode():
    client = logging_client(policy_for(NUMBER, spaces.Discrete(1000), memory="gru"))
    ended, cut = (client.post("/episodes").json() for _ in range(2))

    def send(episode, step, seen, reward=None, **more):
        return client.post("/act", json={"step": step, "observation": seen, "reward": reward} | episode | more)

    assert send(ended, 0, [1]).json() == send(ended, 0, [1]).json() and send(ended, 2, [9], 9).status_code == 409
    assert "needs the last reward" in send(ended, 1, None, terminated=True).text
    assert send(ended, 1, None, 10, terminated=True).json() == {"action": None}
    assert send(cut, 0, [11]).is_success and send(cut, 1, [12], 110, truncated=True).json() == {"action": None}
    assert client.get("/health").json()["episodes"] == 0
    table = read_decision_logs(["log.sqlite"], pytest.fail).table
    assert table["observation"][:, 0].tolist() == [1, 1, 11, 12] and table["reward"].tolist() == [0, 10, 0, 110]
    assert table["terminated"].tolist() == [False, True, False, False] and not table["unfinished"].any()


def test_only_the_same_request_counts_as_a_retry():
    client = logging_client(policy_for(spaces.Dict(a=NUMBER, b=NUMBER), spaces.Discrete(2)))
    step = client.post("/episodes").json() | {"step": 0, "observation": {"a": [1], "b": [2]}}
    answer = client.post("/act", json=step).json()
    for change in ({"observation": {"a": [1], "b": [3]}}, {"reward": 1}, {"action_mask": [1, 0]}, {"temperature": 1}):
        refusal = client.post("/act", json=step | change)
        assert refusal.status_code == 409 and "differs from the one that came as step 0" in refusal.text
    assert client.post("/act", json=step | {"observation": {"b": [2], "a": [1]}}).json() == answer


def test_a_truncated_step_needs_no_mask_and_an_estimate_leaves_out_episodes_that_lack_a_reward():
    policy = policy_for(NUMBER, spaces.Discrete(2), "action_mask")
    client = logging_client(policy)
    for rewards in [(1, 2), (1, 4), (1, None)]:
        step = client.post("/episodes").json() | {"observation": [0], "action_mask": [1, 0]}
        client.post("/act", json=step), client.post("/act", json=step | {"reward": rewards[0]})
        assert client.post(
            "/act", json=step | {"reward": rewards[1], "action_mask": None, "truncated": True}
        ).is_success
    table = in_units_of(policy, read_decision_logs(["log.sqlite"], lambda *_: None, "skip"))
    found = estimate_return(policy, table, 1, False, 0)
    assert found.logged == 4 and "1 of 3 episodes have not ended or lack a reward" in found.warnings[0]
    assert list(found.methods) == ["fitted_q"]


def test_a_request_that_the_log_could_not_be_read_with_is_refused():
    client = logging_client(policy_for(spaces.Dict(seen=NUMBER, secret=NUMBER), NUMBER, critic_keys=["secret"]))
    assert "the log needs whole observations" in client.post("/act", json={"observation": {"seen": [1]}}).text
    assert client.post("/act", json={"observation": {"seen": [1], "secret": [2]}}).is_success


@pytest.mark.parametrize(
    ("space", "distribution", "at_zero"),
    [
        (spaces.Box(0, 4, (1,)), "gaussian", 0.158655),
        (spaces.Box(0, 3, (1,), np.int64), "gaussian", 0.308538),
        (spaces.Box(0, 3, (1,), np.int64), "squashed_gaussian", 0.291398),
    ],
)
def test_an_action_that_is_clipped_or_rounded_is_logged_with_its_own_probability(space, distribution, at_zero):
    policy = policy_for(NUMBER, space, distribution=distribution)
    nn.init.zeros_(policy.head.output.weight), nn.init.zeros_(policy.head.output.bias)
    client = logging_client(policy)
    answers = client.post("/act/batch", json=[{"observation": [0]}] * 200).json()
    client.post("/rewards", json=[{"decision": it["decision"], "reward": 0} for it in answers])
    logged = read_decision_logs(["log.sqlite"], pytest.fail)
    assert np.unique(logged.table["probability"][logged.table["action"][:, 0] == 0]) == pytest.approx(
        [at_zero], abs=1e-5
    )
    table = in_units_of(policy, logged)
    steps = follow(policy, table, np.flatnonzero(table.trainable), Noise(0))
    assert np.exp(steps.log_prob) == pytest.approx(table["probability"][steps.row], rel=1e-4)


def test_integer_keys_are_served_and_logged_as_the_text_that_json_makes_of_them():
    seen = spaces.Dict({1: NUMBER, 2: spaces.Sequence(spaces.Dict({3: NUMBER}))})
    policy = policy_for(seen, spaces.Dict({4: spaces.Discrete(3)}), "action_mask")
    client = logging_client(policy)
    step = {"observation": {"1": [5], "2": [{"3": [6]}]}, "action_mask": {"4": [0, 0, 1]}}
    answer = client.post("/act", json=step).json()
    assert answer["action"] == {"4": 2}
    client.post("/rewards", json=[{"decision": answer["decision"], "reward": 1, "terminated": True}])
    table = read_decision_logs(["log.sqlite"], lambda *_: None, None).table
    assert table["observation/1"][table.trainable].tolist() == [[5]]
    assert table["mask"][table.trainable].tolist() == [[False, False, True]]
