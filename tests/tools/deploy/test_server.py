import json
import os
import subprocess

import httpx
import numpy as np
import pytest
from fastapi.testclient import TestClient
from gymnasium import spaces

import reinforge as rf
from reinforge.http import episodes
from reinforge.http.messages import Limits
from reinforge.tools.deploy import serving
from reinforge.tools.deploy.server import create_app
from tests.support import COMMAND, ENVIRONMENT, policy_for, quick
from tests.toys import Anything

pytestmark = pytest.mark.xdist_group("deploy")
GOOD = {"observation": {"z": [6, 7, 8], "a": 5}, "action_mask": [0, 1, 0, 0], "reward": 0}


def client_for(policy, token=None):
    return TestClient(
        create_app(policy, Limits(body_bytes=4000, episodes=14, idle_seconds=60), token), "http://127.0.0.1"
    )


@pytest.fixture
def client(everything):
    return client_for(rf.load(everything))


def opened(client):
    return client.post("/episodes").json()


def test_the_server_matches_the_actor(client, played):
    episodes = {}
    for rows in played:
        steps = []
        for index, (start, seen, reward, mask, _) in enumerate(rows):
            episodes[index] = opened(client) if start else episodes[index]
            observation = {key: seen[key].tolist() for key in ("az", "za")[index % 2]}
            steps.append(
                {"observation": observation, "reward": reward, "action_mask": mask.tolist(), **episodes[index]}
            )
        answers = (
            client.post("/act/batch", json=steps).json()
            if len(steps) > 1
            else [client.post("/act", json=steps[0]).json()]
        )
        for answer, (*_, action) in zip(answers, rows, strict=True):
            assert answer["action"] == {"pick": action["pick"], "push": pytest.approx(action["push"], abs=1e-5)}


@pytest.mark.parametrize(
    ("change", "status", "cause"),
    [
        ({"observation": {"z": [6], "a": 5}}, 422, "observation/z has shape (1,)"),
        ({"observation": {"z": [6, 7, np.nan], "a": 5}}, 422, "observation/z[2] is nan"),
        ({"observation": {"z": [6, 7, "8"], "a": 5}}, 422, "should hold numbers"),
        ({"observation": {"z": [6, 7, 8], "a": 9}}, 422, "outside Discrete"),
        ({"observation": [1, 2]}, 422, "lacks the entry 'a'"),
        ({"action_mask": None}, 422, "Send action_mask"),
        ({"action_mask": [0, 0, 0, 0]}, 422, "allows nothing"),
        ({"action_mask": [[1], "x"]}, 422, "action mask"),
        ({"reward": "much"}, 422, "body.reward"),
        ({"rewad": 1}, 422, "body.rewad"),
        ({"episode": None}, 422, "POST /episodes"),
        ({"episode": "made up"}, 404, "unknown"),
        ({"observation": [0] * 4000}, 413, "larger than 4,000 bytes"),
    ],
)
def test_a_bad_step_gets_its_cause(client, change, status, cause):
    answer = client.post(
        "/act", content=json.dumps(GOOD | opened(client) | change), headers={"content-type": "application/json"}
    )
    assert (answer.status_code, cause in answer.json()["detail"]) == (status, True), answer.text


def test_a_refused_batch_moves_no_episode_on(client):
    first, second = (GOOD | opened(client) for _ in range(2))
    refused = client.post("/act/batch", json=[first, second | {"action_mask": [0] * 4}])
    assert (refused.status_code, refused.json()["detail"][:7]) == (422, "step 1:")
    assert client.post("/act/batch", json=[first, first]).status_code == 422
    assert client.post("/act", json=first).json() == client.post("/act", json=second).json()


def test_episodes_are_limited_closed_and_expired(client, monkeypatch):
    now = [0]
    monkeypatch.setattr(episodes, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    busy, idle, closed, *_ = (opened(client) for _ in range(14))
    assert client.post("/episodes").status_code == 429
    assert client.delete(f"/episodes/{closed['episode']}").status_code == 204
    assert client.post("/episodes").status_code == 201
    for now[0] in (40, 80):
        assert client.post("/act", json=GOOD | busy).status_code == 200
    assert [client.post("/act", json=GOOD | it).status_code for it in (idle, closed)] == [404, 404]


def test_a_policy_without_memory_needs_no_episode_and_normalises_and_rescales():
    policy = policy_for(spaces.Box(0, 20, (1,)), spaces.Box(10, 20, (1,)), hidden=[])
    (moments,) = policy.connectors.connectors[0].moments
    for tensor, value in [(moments.mean, 10), (moments.variance, 4), (policy.head.output.weight.data, 0.125)]:
        tensor.fill_(value)
    answers = client_for(policy).post("/act/batch", json=[{"observation": [10]}, {"observation": [14]}]).json()
    # 14 reaches the network as 2, which gives a quarter of the way from the middle to the bound.
    assert (answers, moments.count) == ([{"action": [15]}, {"action": [16.25]}], 0)


def test_strangers_are_turned_away():
    guarded, policy = client_for(policy_for(), "secret"), policy_for()
    tries = [{}, {"Authorization": "Bearer secre"}, {"Authorization": "Bearer secret"}]
    assert [guarded.get("/openapi.json", headers=it).status_code for it in tries] == [401, 401, 200]
    assert client_for(policy).get("/policy", headers={"Host": "other.example"}).status_code == 403
    with pytest.raises(rf.SettingsError, match="a token is required"):
        serving.serve(policy, "0.0.0.0", 0, None, False, 1, 1, 1)


@pytest.mark.slow
def test_the_command_serves_on_loopback(everything):
    words = [*COMMAND, "serve", everything, "--port", "0"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True, env=os.environ | ENVIRONMENT) as server:
        try:
            address = server.stdout.readline().strip()
            with httpx.Client(base_url=address, trust_env=False, timeout=60) as client:
                assert client.get("/policy").json()["needs_episode"]
                assert client.post("/act", json=GOOD | opened(client)).json()["action"]["pick"] == 0
        finally:
            server.terminate()
    assert address.startswith("http://127.0.0.1:")


@pytest.mark.parametrize("key", [np.int64(1), (1, 2)], ids=str)
def test_a_run_whose_keys_are_no_text_is_saved_loaded_and_served(key):
    def make():
        return Anything(spaces.Dict({key: spaces.Discrete(2)}), spaces.Dict({key: spaces.Discrete(1, start=7)}))

    run = rf.train(quick(make, steps=32, engine="eager"))
    answer = client_for(rf.load(run.path)).post("/act", json={"observation": {str(key): 1}})
    assert answer.json()["action"] == {str(key): 7}
    assert rf.resume(run.path, steps=64, env=make).metrics[-1]["steps"] == 64
