"""Search and temperatures at play time, in the actor, the commands, the server and exported files."""

import ctypes
import io
import subprocess

import numpy as np
import onnxruntime
import pytest
from fastapi.testclient import TestClient

import reinforge as rf
from reinforge.http.messages import Limits
from reinforge.http.origins import allow_origins, refuse_bad_origins
from reinforge.tools.deploy.server import create_app
from tests.search import toys
from tests.support import command, quick, replayed, same_weights

pytestmark = pytest.mark.slow
NOUGHTS = "open_spiel:tic_tac_toe"


@pytest.fixture(scope="module")
def noughts(tmp_path_factory):
    """Hardly trained, but with uneven probabilities."""
    folder = tmp_path_factory.mktemp("noughts")
    return rf.train(quick(NOUGHTS, {"learning_rate": 0.01}, self_play={"snapshot_every": 64}, run_dir=folder))


def after(run, *moves):
    env = run.make_env()
    observations, _ = env.reset()
    for move in moves:
        observations, *_ = env.step(dict.fromkeys(observations, move))
    return env, next(iter(observations.values()))


def test_ppo_wins_at_once_and_blocks_by_search(noughts):
    actor = noughts.policy().actor(simulations=300)
    for moves, right in [((0, 3, 1, 4), 2), ((0, 4, 1), 2), ((8, 4, 5), 2), ((0, 4, 8, 1), 7)]:
        env, observation = after(noughts, *moves)
        assert actor.act(observation, env=env) == right
        assert env.spiel_state.history() == list(moves)
    env, observation = after(noughts, 0, 3, 1, 4)
    decision = actor.decide(observation, env=env)
    assert decision.value == pytest.approx(1, abs=1e-5)
    assert decision.probabilities["action"][2] > 0.9


@pytest.mark.parametrize("experiment", [quick(toys.Counter, steps=32), replayed(toys.Counter, steps=48)])
def test_search_lifts_an_untrained_policy_of_a_single_agent(experiment):
    run = rf.train(experiment)
    assert run.evaluate(2).mean_return < 5
    assert run.evaluate(2, simulations=100).mean_return == 5


def test_an_actor_that_searches_needs_the_right_env(noughts):
    actor = noughts.policy().actor(simulations=4)
    env, observation = after(noughts, 0)
    with pytest.raises(rf.InputError, match="needs the env too"):
        actor.act(observation)
    with pytest.raises(rf.InputError, match="not that of the agent whose turn it is"):
        actor.act(after(noughts, 1)[1], env=env)
    with pytest.raises(rf.InputError, match="env should be"):
        actor.act(observation, env=NOUGHTS)


@pytest.mark.parametrize(
    "given",
    [
        {"explore": 0.01},
        {"explore": "no"},
        {"temperature": -1},
        {"temperature": float("nan")},
        {"temperature": 1, "explore": True},
        {"simulations": 1.5},
        {"simulations": 10**9},
        {"simulations": 2, "batch": 2},
    ],
)
def test_bad_keywords_of_an_actor_are_named(noughts, given):
    with pytest.raises(rf.InputError, match=list(given)[-1]):
        noughts.policy().actor(**given)


def test_a_rate_is_no_answer_to_explore_anywhere(noughts):
    for call in (noughts.evaluate, lambda **given: rf.compare({"a": noughts, "b": "random"}, **given)):
        with pytest.raises(rf.ReinforgeError, match="explore"):
            call(explore=0.01)


def test_policies_that_cannot_search_or_temper_say_why():
    with pytest.raises(rf.SettingsError, match="remembers earlier steps"):
        rf.train(quick(steps=32, network={"memory": "gru"})).policy().actor(simulations=2)
    with pytest.raises(rf.InputError, match="probabilities of discrete actions"):
        rf.train(quick("Pendulum-v1", steps=32)).policy().actor(temperature=0.5)


@pytest.mark.parametrize("temperature", [0.25, 1, 4])
def test_a_temperature_is_a_power_of_the_probabilities(noughts, temperature):
    policy = noughts.policy()
    _, observation = after(noughts, 4)
    wanted = policy.actor().decide(observation).probabilities["action"] ** (1 / temperature)
    wanted /= wanted.sum()
    actor = policy.actor(temperature=temperature, seed=0)
    decision = actor.decide(observation)
    assert decision.probabilities["action"] == pytest.approx(wanted, abs=1e-5)
    assert np.exp(decision.log_prob) == pytest.approx(wanted[decision.action], abs=1e-5)
    counts = np.bincount([actor.act(observation) for _ in range(3000)], minlength=9)
    assert counts / 3000 == pytest.approx(wanted, abs=0.03)
    assert counts[4] == 0
    assert policy.actor(temperature=0).act(observation) == wanted.argmax()


def test_snapshots_load_as_checkpoints(noughts):
    first, *_, last = noughts.snapshots
    assert first == "snapshot-0"
    assert not same_weights(rf.load(noughts, checkpoint=first), rf.load(noughts, checkpoint=last))
    assert list(noughts.evaluate(2, checkpoint=first).versus) == ["random"]
    with pytest.raises(rf.CheckpointError, match=r"no 'snapshot-7'\. It has snapshot-0, "):
        rf.load(noughts, checkpoint="snapshot-7")


def test_the_arena_lets_runs_search(noughts):
    def losses(*words):
        done = command("arena", NOUGHTS, noughts.path, "minimax:2", "--games", 20, *words)
        return sum(int(line.split(" lost")[0].split()[-1]) for line in done.stdout.splitlines() if " lost" in line)

    assert 2 * losses("--simulations", 300) < losses()


@pytest.mark.parametrize(
    "settings",
    [
        {"env": NOUGHTS, "self_play": {"opponents": "mcts:4"}},
        {"env": NOUGHTS, "policies": {"player_1": {"script": "minimax:1"}}, "evaluation": {"episodes": 2}},
        {"env": toys.Counter, "teacher": "minimax:1", "imitation": {"steps": 32, "fade": 32}},
    ],
)
def test_the_built_in_players_take_any_players_place(settings):
    assert rf.train(quick(steps=160, **settings)).metrics[-1]["steps"] == 160


def test_search_is_not_filmed():
    run = rf.train(quick("FrozenLake-v1", steps=32, env_args={"is_slippery": False}))
    imageio = pytest.importorskip("imageio_ffmpeg")
    rf.play(run, video="lake.mp4", max_steps=3, simulations=8)
    assert imageio.count_frames_and_secs("lake.mp4")[0] <= 5


def test_a_human_plays_in_the_terminal(noughts, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("nine\n" + "".join(f"{move}\n" for move in range(9))))
    done = command("play", noughts.path, "--human", "--seat", "player_1", "--simulations", 300, "--seed", 0)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("player_0 plays ")
    assert "Type the number of one of those moves" in done.stdout
    assert "You lose. Returns: player_0 1, player_1 -1" in done.stdout


def test_a_human_sees_no_hidden_card_and_may_stop(monkeypatch):
    run = rf.train(quick("open_spiel:kuhn_poker", steps=32))
    monkeypatch.setattr("sys.stdin", io.StringIO("q\n"))
    done = command("play", run.path, "--human", "--seed", 0)
    assert done.returncode == 0, done.stderr
    assert "Your moves: 0 (Pass), 1 (Bet)" in done.stdout
    assert "Returns" not in done.stdout
    assert command("play", run.path, "--human", "--seat", "dealer").returncode == 2


def in_json(observation):
    return {key: np.asarray(value).tolist() for key, value in observation.items()}


def test_each_request_may_have_its_own_temperature(noughts):
    policy = noughts.policy()
    _, observation = after(noughts, 4)
    client = TestClient(create_app(policy, Limits(10**6, 10, 60)), base_url="http://localhost")
    steps = [{"observation": in_json(observation)} | own for own in ({}, {"temperature": 0}, {"temperature": 50})]
    actions = [answer["action"] for answer in client.post("/act/batch", json=steps * 200).json()]
    assert {*actions[0::3], *actions[1::3]} == {policy.actor().act(observation)}
    assert set(actions[2::3]) == {0, 1, 2, 3, 5, 6, 7, 8}
    # Each request draws anew.
    assert len({client.post("/act", json=steps[2]).json()["action"] for _ in range(20)}) > 1
    assert client.post("/act", json=steps[0] | {"temperature": -1}).status_code == 422


def test_only_a_page_from_a_named_origin_may_call(noughts):
    app = create_app(noughts.policy(), Limits(10**6, 10, 60), token="secret")
    allow_origins(app, ["https://example.com"])
    client = TestClient(app, base_url="http://localhost")
    asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,content-type"}
    assert client.options("/act", headers=asks | {"Origin": "https://example.com"}).status_code == 200
    assert client.options("/act", headers=asks | {"Origin": "https://example.org"}).status_code == 400
    refused = client.get("/health", headers={"Origin": "https://example.com"})
    assert (refused.status_code, refused.headers["access-control-allow-origin"]) == (401, "https://example.com")
    for origin in ("*", "null", "example.com", "https://example.com/"):
        with pytest.raises(rf.SettingsError, match="--allow-origin"):
            refuse_bad_origins([origin])


@pytest.mark.parametrize("algorithm", ["ppo", "alphazero"])
def test_files_give_the_probabilities_and_the_value(noughts, algorithm):
    run = noughts
    if algorithm == "alphazero":
        network = {"encoder": {"name": "board", "channels": 4, "blocks": 1}}
        run = rf.train(NOUGHTS, {"name": algorithm, "simulations": 2}, network=network, num_envs=8, steps=256)
    _, observation = after(run, 4, 0)
    decision = run.policy().actor().decide(observation)
    wanted = pytest.approx([decision.action, *decision.probabilities["action"], decision.value], abs=1e-5)
    for file in ("policy.onnx", "policy.c"):
        rf.export(run, file, outputs=["probabilities", "value"], float32=file.endswith("onnx"))

    given = {name: np.float32([value]) for name, value in observation.items()}
    feed = {name if name == "action_mask" else f"observation/{name}": value for name, value in given.items()}
    outputs = onnxruntime.InferenceSession("policy.onnx").run(["action", "probabilities", "value"], feed)
    assert np.concatenate(outputs, axis=None) == wanted

    subprocess.run(["cc", "-shared", "-fPIC", "policy.c", "-o", f"{algorithm}.so", "-lm"], check=True)
    action, probabilities, value = (np.zeros(size, np.float32) for size in (1, 9, 1))
    seen = np.concatenate([given["observation"], given["player"]], axis=None)
    arguments = seen, action, given["action_mask"], probabilities, value
    ctypes.CDLL(f"./{algorithm}.so").policy_act(*(ctypes.c_void_p(array.ctypes.data) for array in arguments))
    assert np.concatenate([action, probabilities, value]) == wanted


def test_a_file_has_only_the_outputs_that_its_policy_can_give():
    run = rf.train(replayed(steps=48))
    rf.export(run, "policy.onnx", outputs="value")
    assert [output.name for output in onnxruntime.InferenceSession("policy.onnx").get_outputs()] == ["action", "value"]
    for outputs, cause in [("probabilities", "no probabilities"), ("values", "may name")]:
        with pytest.raises(rf.SettingsError, match=cause):
            rf.export(run, "other.onnx", outputs=outputs)
