"""`env: external`: what simulators send reaches the rollout once, and nothing else does."""

import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import gymnasium as gym
import httpx
import numpy as np
import pytest
from gymnasium import spaces

import reinforge as rf
from examples.external_client import Client, EpisodeGone, Finished, play, push
from reinforge.collect import PolicyPlayer, PolicyRouter, RolloutSettings, Runner
from reinforge.envs.external.adapter import ExternalEnvs
from reinforge.envs.external.settings import External
from reinforge.policy.exploration import Sample
from reinforge.storage.yaml_form import parse_yaml
from tests.support import COMMAND, ENVIRONMENT, ROOT, command, policy_for

NUMBER = {"observation_space": {"type": "Box", "shape": 1}, "action_space": {"type": "Discrete", "n": 1000}}
POLE = parse_yaml(re.findall("```yml\n(.*?)```", (ROOT / "docs/external.md").read_text(), re.DOTALL)[0], "the manual")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Collecting:
    """A runner with two places for episodes, which collects in a thread while the test is its client."""

    def __init__(self, stack, **arguments):
        self.pool = stack.enter_context(ThreadPoolExecutor())
        self.env = ExternalEnvs(External(**NUMBER | arguments, port=(port := free_port())), 2)
        self.close = stack.enter_context(ExitStack())
        self.close.callback(self.env.close)
        self.http = stack.enter_context(httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=30, trust_env=False))
        agent = self.env.groups[0]
        policy = policy_for(agent.observation_space, agent.action_space, "action_mask" if agent.mask else None)
        player = PolicyPlayer(policy, Sample(), 0, "eager", RolloutSettings(1.0, 2))
        self.runner = Runner(self.env, PolicyRouter({"default": player}, lambda _: "default"))

    def collect(self, length):
        return self.pool.submit(self.runner.collect, length)

    def open(self):
        return self.http.post("/episodes").json()["episode"]

    def send(self, episode, step, seen, reward=None, timeout=30, **more):
        body = {"episode": episode, "step": step, "observation": seen, "reward": reward, **more}
        return self.http.post("/act", json=body, timeout=timeout)


@pytest.fixture
def collecting():
    with ExitStack() as stack:
        yield lambda **arguments: Collecting(stack, **arguments)


def transitions(rollout):
    table = rollout.tables["default"]
    rows = np.flatnonzero(table.trainable)
    seen, after = table["observation"][:, 0], table["next"][rows]
    columns = seen[rows], table["action"][rows, 0], table["reward"][after], seen[after], table["terminated"][after]
    return sorted(zip(*(it.tolist() for it in columns), strict=True))


def test_retries_refusals_and_abandoned_episodes_add_no_transition(collecting):
    server = collecting()
    rollout, whole, gone = server.collect(2), server.open(), server.open()
    assert server.http.post("/episodes").status_code == 429
    first = server.send(whole, 0, [1]).json()["action"]
    assert [server.send(whole, 0, [1]).json() for _ in range(3)] == [{"action": first}] * 3
    kept = server.send(gone, 0, [11]).json()["action"]
    server.send(gone, 1, [12], 110)
    refusals = [
        (server.send(whole, 2, [9], 9), 409, "next step is 1"),
        (server.send(whole, 0, [9]), 409, "differs"),
        (server.send(gone, 1, [12], 9), 409, "differs"),
        (server.send(whole, 1, [9, 9], 9), 422, "has shape"),
        (server.send(whole, 1, [9]), 422, "needs the `reward`"),
        (server.send(whole, 1, [9], 1e39), 422, "reward is 1e+39"),
        (server.send(whole, None, [9], 9), 422, "needs `step`"),
        (server.send(whole, 1, None, 9, truncated=True), 422, "needed to bootstrap"),
        (server.send(whole, 1, [9], 9, action_mask=[1]), 422, "expects none"),
        (server.send("made-up", 0, [9]), 404, "unknown"),
    ]
    assert [(it.status_code, cause in it.text) for it, _, cause in refusals] == [(it[1], True) for it in refusals]
    second = server.send(whole, 1, [2], 10).json()["action"]
    assert server.http.delete(f"/episodes/{gone}").status_code == 204
    heir = server.open()
    assert "cannot have a reward" in server.send(heir, 0, [9], 9).text
    assert "cannot end before" in server.send(heir, 0, [9], terminated=True).text
    third = server.send(heir, 0, [21]).json()["action"]
    assert server.send(whole, 2, None, 20, terminated=True).json() == {"action": None}
    assert server.send(whole, 2, None, 20, terminated=True).status_code == 404
    server.send(heir, 1, [22], 210, truncated=True)

    rollout = rollout.result(30)
    expected = [(1, first, 10, 2, False), (2, second, 20, 2, True), (11, kept, 110, 12, False)]
    assert transitions(rollout) == [*expected, (21, third, 210, 22, False)] and rollout.steps == 4
    assert [(it.length, it.returns["agent"]) for it in rollout.episodes] == [(2, 30), (1, 210)]


def test_an_episode_expires_while_its_client_is_silent_but_not_while_the_trainer_is(collecting):
    server = collecting(idle_seconds=1.5)
    patient, silent = server.open(), server.open()
    with pytest.raises(httpx.ReadTimeout):
        server.send(patient, 0, [1], timeout=1.7)
    assert server.send(silent, 0, [9]).status_code == 404 and server.http.get("/health").json() == {"episodes": 1}
    assert server.send(patient, 1, [2], 10).status_code == server.http.delete(f"/episodes/{patient}").status_code == 409
    rollout = server.collect(1)
    actions = [server.send(patient, 0, [1]).json()["action"], server.send(patient, 1, [2], 10).json()["action"]]
    waiting = server.pool.submit(server.send, patient, 2, [3], 20)
    assert transitions(rollout.result(30)) == [(1, actions[0], 10, 2, False), (2, actions[1], 20, 3, False)]
    server.close.close()
    assert waiting.result(30).status_code == 410


def test_a_batch_counts_as_a_whole_and_masks_apply(collecting):
    server = collecting(action_space={"type": "Discrete", "n": 3}, action_mask=True)
    rollout, names = server.collect(1), [server.open(), server.open()]

    def send(step, masks, **more):
        steps = [
            {"episode": name, "step": step, "observation": [at + 10 * step], "action_mask": mask, **more}
            for at, (name, mask) in enumerate(zip(names, masks, strict=True))
        ]
        return server.http.post("/act/batch", json=steps).json()

    assert send(0, [[1, 0, 0], None]) == {"detail": "step 1: `action_mask` is missing"}
    assert send(0, [[0, 0, 1], [0, 1, 0]]) == [{"action": 2}, {"action": 1}]
    assert send(1, [None, None], reward=5, truncated=True) == [{"action": None}] * 2
    assert transitions(rollout.result(30)) == [(0, 2, 5, 10, False), (1, 1, 5, 11, False)]


def test_the_servers_token_and_limits_apply(collecting, monkeypatch):
    with pytest.raises(rf.SettingsError, match=r"env_args.host: .* is not loopback, so a token is required"):
        collecting(host="0.0.0.0")
    monkeypatch.setenv("REINFORGE_TOKEN", "secret")
    server = collecting(max_body_bytes=200)
    assert server.http.post("/episodes").status_code == 401
    server.http.headers["Authorization"] = "Bearer secret"
    assert server.send(server.open(), 0, [0] * 200).status_code == 413
    assert server.http.get("/policy").json()["limits"]["episodes"] == 2


def test_spaces_are_given_as_objects_or_described_with_defaults():
    node = {"type": "Box", "shape": [2], "low": [0, 1], "high": 3}
    described = {
        "graph": {"type": "Graph", "node": node},
        "list": {"type": "Sequence", "item": {"type": "Discrete", "n": 3}},
        "pair": {
            "type": "Tuple",
            "items": [{"type": "MultiDiscrete", "n": [2, 3]}, {"type": "MultiBinary", "shape": 2}],
        },
    }
    meant = spaces.Dict(
        graph=spaces.Graph(spaces.Box(np.float32([0, 1]), np.float32([3, 3])), None),
        list=spaces.Sequence(spaces.Discrete(3)),
        pair=spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)]),
    )
    for given in ({"type": "Dict", "items": described}, meant):
        stored = rf.Experiment(env="external", env_args=NUMBER | {"observation_space": given}).env_args
        assert External(**stored).observation_space == meant


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"env_args": {}}, "env_args.observation_space: this setting is required"),
        ({"env_args": NUMBER | {"prot": 1}}, "env_args.prot: .* Did you mean 'port'"),
        ({"env_args": NUMBER | {"action_space": 2}}, "env_args.action_space: should be a Gymnasium space"),
        ({"env_args": NUMBER | {"action_space": {"type": "box"}}}, "Did you mean 'Box'"),
        ({"env_args": NUMBER | {"action_space": {"type": "Box"}}}, "a Box needs `shape`"),
        ({"env_args": NUMBER | {"action_space": {"type": "Box", "shape": 1, "hi": 1}}}, "action_space.hi: not a"),
        ({"env_args": NUMBER | {"action_space": {"type": "Discrete", "n": 0}}}, "env_args.action_space: .*positive"),
        ({"workers": 2}, "workers: does not apply"),
        ({"wrappers": ["ClipAction"]}, "wrappers: does not apply"),
        ({"evaluation": {}}, "evaluation.env: is required"),
        ({"algorithm": {"central_critic": True}}, "needs several agents"),
        ({"algorithm": "bc", "dataset": "log.csv"}, "learns from a dataset alone"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(settings, cause):
    with pytest.raises(rf.SettingsError, match=cause):
        rf.Experiment(**{"env": "external", "env_args": NUMBER} | settings)


def test_the_examples_cart_moves_as_gymnasiums_does():
    env = gym.make("CartPole-v1")
    state = env.reset(seed=0)[0].tolist()
    for action in (0, 1, 1, 1, 0):
        assert (state := push(state, action)) == pytest.approx(env.step(action)[0], abs=1e-6)


def keep_playing(url, rule=play):
    client = Client(url, patience=60)
    with closing(client.connection), suppress(Finished):
        while True:
            with suppress(EpisodeGone):
                rule(client)
                client.patience = 2


def recall(client):
    """The reward is for repeating, after a blank step, a cue that only the first step shows."""
    episode, cue = client.post("/episodes")["episode"], np.random.default_rng().integers(2).item()
    client.post("/act", episode=episode, step=0, observation=[2 * cue - 1])
    action = client.post("/act", episode=episode, step=1, observation=[0], reward=0)["action"]
    client.post("/act", episode=episode, step=2, observation=None, reward=float(action == cue), terminated=True)


def recalls(policy):
    """Whether it is right by a margin, which an untrained network never has."""
    (actor := policy.actor(batch=2)).act([[-1], [1]])
    decision = actor.decide([[0], [0]])
    scores = (decision.q_values or decision.probabilities)["action"]
    return scores[0, 0] - scores[0, 1] > 0.5 < scores[1, 1] - scores[1, 0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "algorithm",
    [
        {"name": "ppo", "rollout_length": 16, "learning_rate": 3e-3},
        {"name": "dqn", "warmup_steps": 200, "learning_rate": 3e-3, "steps_per_update": 4, "minibatch_size": 32},
    ],
    ids=["ppo", "dqn"],
)
def test_a_policy_with_memory_learns_from_clients_that_interleave(algorithm):
    arguments = NUMBER | {"action_space": spaces.Discrete(2), "port": (port := free_port())}
    for _ in range(3):
        threading.Thread(target=keep_playing, args=[f"http://127.0.0.1:{port}", recall], daemon=True).start()
    network = {"memory": "gru", "memory_size": 16, "hidden": [16], "window": 4}
    settings = {"env": "external", "env_args": arguments, "algorithm": algorithm, "network": network, "steps": 10_000}
    with rf.Trainer(settings) as trainer:
        # The clients' timing makes each run differ, so it goes on until it has learned.
        while trainer.steps < 10_000 and not (recalls(trainer.policies["default"]) and trainer.steps > 1500):
            trainer.train(until=min(trainer.steps + 500, 10_000))
    assert recalls(rf.load(trainer.run_dir))


@pytest.mark.slow
def test_a_run_survives_a_killed_client_and_ctrl_c_and_then_evaluates_exports_and_serves():
    url = f"http://127.0.0.1:{(port := free_port())}"
    Path("pole.yaml").write_text(str(POLE))
    words = f"env_args.port={port}", "algorithm.rollout_length=32", "evaluation.env=CartPole-v1", "--run-dir", "run"
    with ExitStack() as stack:

        def start(*program):
            process = stack.enter_context(
                subprocess.Popen(
                    program,
                    env=os.environ | ENVIRONMENT,
                    stdout=subprocess.PIPE,
                    text=True,
                    # A shell's background job ignores Ctrl-C, and its children inherit that.
                    preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
                )
            )
            stack.callback(process.kill)
            return process

        trainer = start(*COMMAND, "train", "pole.yaml", *words)
        clients = [start(sys.executable, "-S", ROOT / "examples/external_client.py", url) for _ in range(2)]
        for rows, client in enumerate(clients, 1):
            while not (Path("run/config.yaml").exists() and len(rf.Run("run").metrics) >= rows):
                assert trainer.poll() is None
                time.sleep(0.05)
            client.kill()
        trainer.send_signal(signal.SIGINT)
        assert trainer.wait(60) == 130

        with rf.Trainer.resume("run") as resumed:
            start(sys.executable, "-S", ROOT / "examples/external_client.py", url)
            assert 1200 <= (before := resumed.steps) < resumed.iterate()["steps"] <= before + 16 * 32
            with pytest.raises(rf.SettingsError, match="cannot reach into external simulators"):
                resumed.set_env(gravity=1)
        server = start(*COMMAND, "serve", "run", "--port", "0")
        client = Client(server.stdout.readline().strip())
        with closing(client.connection):
            assert play(client) > 5
    assert "there is no env to make" in command("record", "run", "--out", "data").stderr
    assert command("evaluate", "run").stdout.startswith("Mean return")
    assert len(rf.Run("run").evaluate(2, env="CartPole-v1").returns) == 2
    assert command("export", "run", "pole.onnx").returncode == command("report", "run").returncode == 0
