"""The envs of reasoning-gym, TextArena and OpenEnv."""

import json
import re
import sys
from types import SimpleNamespace

import pytest

import reinforge as rf
from tests.language_toys import talking

pytestmark = [pytest.mark.xdist_group("language"), pytest.mark.slow]

SUMS = {"min_terms": 2, "max_terms": 2}
needs_reasoning_gym = pytest.mark.skipif(sys.platform == "win32", reason="it has no wheels for Windows")


def solver(question):
    first, sign, second = re.search(r"(\d+) ([+-]) (\d+)", question).groups()
    return f"So <answer>{int(first) + int(sign + second)}</answer>"


@needs_reasoning_gym
def test_reasoning_gyms_verifier_gives_the_reward():
    right = rf.evaluate(solver, "reasoning_gym:chain_sum", 10, env_args=SUMS)
    assert right.returns == [1] * 10
    assert len({messages[0]["content"] for messages in right.conversations}) == 10
    assert rf.evaluate(lambda _: "no idea", "reasoning_gym:prime_factorization", 5).mean_return == 0


class Bisection:
    def reset(self):
        self.low, self.high, self.guess = 1, 20, None

    def act(self, news):
        if self.guess and "higher" in news:
            self.low = self.guess + 1
        elif self.guess:
            self.high = self.guess - 1
        self.guess = (self.low + self.high) // 2
        return f"[{self.guess}]"


def test_a_game_of_textarena_shows_only_what_is_new():
    played = rf.evaluate(Bisection(), "textarena:GuessTheNumber-v0", 8)
    assert played.returns == [1] * 8
    longest = max(played.conversations, key=len)
    assert len(longest) > 4 and len(longest[4]["content"]) < 60 < len(longest[0]["content"])


@pytest.mark.parametrize(
    "env", [pytest.param("reasoning_gym:chain_sum", marks=needs_reasoning_gym), "textarena:GuessTheNumber-v0"]
)
def test_grpo_trains_and_resumes_on_them(speller, env):
    run = rf.train(talking(speller, env, num_envs=4, steps=4))
    assert rf.resume(run.path, steps=20).metrics[-1]["steps"] >= 20


@pytest.mark.parametrize(
    ("env", "message"),
    [
        pytest.param("reasoning_gym:chain_sun", "Did you mean 'chain_sum'", marks=needs_reasoning_gym),
        ("textarena:GuessTheNumbr-v0", "Did you mean 'GuessTheNumber-v0'"),
        ("textarena:TicTacToe-v0", "cannot be played alone"),
    ],
)
def test_an_env_that_cannot_be_used_is_named(env, message):
    with pytest.raises(rf.SettingsError, match=message):
        rf.evaluate(solver, env, 1)


class Client:
    """Stands for OpenEnv's client of a server that echoes, and pays for length."""

    def __init__(self, base_url):
        assert base_url == "http://127.0.0.1:1"

    def sync(self):
        return self

    connect = close = sync

    def reset(self, seed):
        return SimpleNamespace(observation={"echo": "ready"})

    def step(self, action):
        return SimpleNamespace(observation={"echo": action["text"]}, reward=len(action["text"]), done=True)


@pytest.mark.parametrize(("key", "seen"), [("echo", "ready"), (None, json.dumps({"echo": "ready"}))])
def test_an_openenv_session_gets_the_action_under_its_key(monkeypatch, key, seen):
    monkeypatch.setitem(sys.modules, "openenv.core", SimpleNamespace(GenericEnvClient=Client))
    arguments = {"action_key": "text", "observation_key": key}
    played = rf.evaluate(lambda text: text, "openenv:http://127.0.0.1:1", 2, env_args=arguments)
    assert played.returns == [len(seen)] * 2
