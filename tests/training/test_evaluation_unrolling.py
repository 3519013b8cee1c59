"""Evaluation takes the fast path, and plays the same episodes as it would step by step."""

import random

import gymnasium as gym
import pytest

import reinforge as rf
from reinforge.capture import function
from reinforge.collect import Runner, play
from reinforge.envs.randomness import OwnRandomness
from reinforge.training.evaluation import evaluate
from tests.support import quick


@pytest.fixture
def progress(monkeypatch):
    """The number of steps in each call of an unroller, and a 1 for each ordinary step."""
    steps = []
    for name in ("_step", "_unroll"):
        method = getattr(Runner, name)

        def counted(runner, *arguments, method=method):
            before = arguments[-1].calls
            result = method(runner, *arguments)
            steps.append(arguments[-1].calls - before)
            return result

        monkeypatch.setattr(Runner, name, counted)
    return steps


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "episodes", "settings", "has_time_limit"),
    [
        ("CartPole-v1", 41, {}, False),
        ("Pendulum-v1", 5, {"network": {"memory": "lstm"}, "connectors": ["previous_reward"]}, True),
        ("Pendulum-v1", 7, {"num_envs": 4, "workers": 2}, True),
    ],
)
def test_the_episodes_are_the_same_and_few_steps_are_wasted(
    env, episodes, settings, has_time_limit, progress, monkeypatch
):
    run = rf.train(quick(env, steps=1, **settings))
    progress.clear()
    unrolled = run.evaluate(episodes, explore=True)
    taken = sum(progress)
    assert max(progress) >= 8

    progress.clear()
    monkeypatch.setattr(play, "tape_unroller_for", lambda env, router: None)
    stepped = run.evaluate(episodes, explore=True)
    assert max(progress) == 1
    assert (unrolled.returns, unrolled.lengths) == (stepped.returns, stepped.lengths)
    assert sum(progress) <= taken <= sum(progress) * (1 if has_time_limit else 17 / 16)


def test_later_evaluations_record_nothing_and_play_as_a_first_one_would(monkeypatch):
    lineup = rf.train(quick("Pendulum-v1", steps=1, network={"memory": "lstm"})).lineup(None)
    settings = lineup.evaluation_settings(None, episodes=2, explore=True)
    config = lineup.config(settings)
    before = evaluate(config, lineup.policies, {})
    lineup.policies["default"].head.output.bias.data += 0.3
    wanted = evaluate(lineup.config(settings), lineup.policies, {})
    monkeypatch.setattr(function, "Tape", None)
    assert evaluate(config, lineup.policies, {}).returns == wanted.returns != before.returns


def test_an_envs_draws_from_pythons_generator_follow_its_own_seed_alone():
    def draw(generator):
        return generator.gauss(), generator.getrandbits(9000)

    inside = random.Random(3)
    outside = random.Random(4)
    random.seed(4)
    randomness = OwnRandomness(gym.Env(), 3)
    for _ in range(5):
        assert randomness.call(draw, random) == draw(inside)
        assert draw(random) == draw(outside)
