import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import reinforge as rf
from reinforge.checking import check
from tests.support import command
from tests.toys import Anything, Counter, Recall, Unrepeatable, UsesGlobalRandomness


def report_of(env, **settings):
    return check(rf.Experiment(env=env, **settings), steps=50)


def changed(change, space=None):
    return lambda: gym.wrappers.TransformObservation(Counter(), change, space)


class OldStep(Counter):
    def step(self, action):
        return super().step(action)[:4]


class OldReset(Counter):
    def reset(self, **arguments):
        return super().reset(**arguments)[0]


def test_a_sound_env_gets_its_policy_described():
    report = report_of(Recall, network={"memory": "lstm"}, connectors=["previous_action"])
    assert (report.problems, report.notes) == ([], [])
    assert report.description[1:] == [
        "  input observation/clock: Box(0.0, 1.0, (1,), float32) -> flat",
        "  input observation/sign: Discrete(4, start=-1) -> one-hot",
        "  input previous_action: Box(-inf, inf, (5,), float32) -> flat",
        "  connectors: previous_action, normalize, scale_reward",
        "  hidden layers after 10 features: [64, 64], tanh",
        "  memory: lstm, 64 wide",
        "  action: Discrete(4, start=-1) <- categorical",
        "  action mask: in info, 4 slots",
    ]


def test_a_policy_that_draws_on_pytorchs_generator_is_not_blamed_on_the_env():
    assert report_of(lambda: Anything(actions=rf.Simplex(3))).problems == []


@pytest.mark.parametrize(
    ("env", "words"),
    [
        (changed(lambda it: it, spaces.Box(0, 2, (1,))), "observation[0] was 3, outside its declared bounds [0, 2]"),
        (changed(lambda it: it, spaces.Box(0, 2, (4,))), "has shape (1,), but its space declares (4,)"),
        (lambda: Counter(faults={9: "nan reward"}), "step 9: reward is nan"),
        (OldStep, "step should return (observation, reward, terminated, truncated, info)"),
        (OldReset, "reset should return (observation, info)"),
        (Unrepeatable, "The same seed and actions gave different episodes"),
        (UsesGlobalRandomness, "self.np_random"),
    ],
)
def test_a_breach_is_reported_in_plain_words(env, words):
    (problem,) = report_of(env).problems
    assert words in problem


@pytest.mark.parametrize(
    ("env", "words"),
    [
        (changed(lambda it: it.astype(np.float64)), "is float64, but its space declares float32"),
        (lambda: Counter(500), "No episode ended in 50 steps"),
        (lambda: gym.wrappers.TransformReward(Counter(), lambda _: 0), "Every reward was 0"),
    ],
)
def test_what_is_allowed_but_suspect_gets_a_note(env, words):
    report = report_of(env)
    assert (report.problems, len(report.notes)) == ([], 1)
    assert words in report.notes[0]


def test_the_command_exits_with_1_on_a_problem(tmp_path):
    done = command("check", "tests.toys:Unrepeatable", "--steps", "20")
    assert done.returncode == 1
    assert "problem: The same seed" in done.stdout
    assert not list(tmp_path.iterdir())
