import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper

import reinforge as rf
from reinforge.tools.check import check
from tests.envs.test_untidy import Batch, TinyCue
from tests.games import Chase, Comings, Rates, Turns
from tests.support import command
from tests.toys import Anything, Counter, Device, Recall, SharedCue, Spot, Unrepeatable, UsesGlobalRandomness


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
        (changed(lambda it: it, spaces.Box(0, 1, (1,))), "observation[0] was 2, outside its declared bounds [0, 1]"),
        (changed(lambda it: it, spaces.Box(0, 2, (4,))), "has shape (1,), but its space declares (4,)"),
        (lambda: Counter(faults={9: "nan reward"}), "step 9: reward is nan"),
        (OldStep, "step returned four values. That is the old Gym API"),
        (OldReset, "reset should return (observation, info)"),
        (Unrepeatable, "The same seed and actions gave different episodes"),
        (UsesGlobalRandomness, "self.np_random"),
    ],
)
def test_a_space_violation_is_reported_in_plain_words(env, words):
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


@pytest.mark.parametrize(
    ("arguments", "kind", "words"),
    [
        ({}, "problems", "resets in the same step in which an episode ends, but it declares no mode"),
        ({"declared": "NextStep"}, "problems", "but it declares NEXT_STEP. Set metadata['autoreset_mode']"),
        ({"mode": "NextStep", "declared": "SameStep"}, "problems", "resets in the step after an episode ends"),
        ({"mode": "Disabled"}, "problems", "AutoresetMode.DISABLED"),
        ({"mode": "NextStep"}, "problems", "resets in the step after an episode ends, but it declares no mode"),
    ],
)
def test_a_vector_envs_real_autoreset_mode_is_found(arguments, kind, words):
    report = report_of(Batch, env_args=arguments)
    assert len(report.problems + report.notes) == 1
    assert words in getattr(report, kind)[0]


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vector_env_that_declares_its_mode_rightly_passes(mode):
    report = check(rf.Experiment(env=lambda: VectorWrapper(SyncVectorEnv([pole] * 3, autoreset_mode=mode))), steps=150)
    assert (report.problems, report.notes) == ([], [])


def pole():
    return gym.make("CartPole-v1")


class SharedAndGlobal(SharedCue):
    np_random = np.random


def test_copies_that_share_a_simulator_are_told_to_use_workers():
    done = command("check", "tests.toys:SharedCue", "--steps", "30")
    assert (done.returncode, "setting `workers` to `num_envs`" in done.stdout) == (1, True)
    assert report_of(SharedCue, num_envs=2, workers=2).problems == report_of(SharedCue, num_envs=1).problems == []
    assert "workers=1" in report_of(SharedCue, num_envs=1, evaluation={}).problems[0]
    assert ["workers" in it for it in report_of(SharedAndGlobal).problems] == [True, False]


def test_an_env_that_exists_only_once_passes_only_with_settings_that_allow_for_that():
    assert "set num_envs=1" in report_of(Device).problems[0]
    assert "evaluation needs envs of its own" in report_of(Device, num_envs=1, evaluation={}).problems[0]
    assert report_of(Device, num_envs=1).problems == []


class CountsTwice(Turns):
    def step(self, action):
        super().step(action)
        if action is not None and self.time == len(self.script):
            self._cumulative_rewards["o"] += self.rewards["o"]


@pytest.mark.parametrize(
    ("env", "words"),
    [
        (CountsTwice, "last() gave o the reward -2, but `rewards` had given it -1"),
        (lambda: Turns([("x", {"x": 1})] * 2), "o never acted"),
        (lambda: Counter(1, truncate=True), "Every episode was truncated after one step"),
    ],
)
def test_faults_in_a_games_bookkeeping_are_reported(env, words):
    (problem,) = report_of(env).problems
    assert words in problem


@pytest.mark.parametrize("env", [Turns, Comings, Rates, Chase, "classic/tictactoe-v3", "mpe/simple_spread-v4"])
def test_sound_games_pass(env):
    assert report_of(env).problems == []


@pytest.mark.slow
def test_a_network_that_is_large_because_of_its_input_gets_a_note():
    (note,) = check(rf.Experiment(env=Spot, env_args={"shape": (200, 200, 3)}), steps=9).notes
    assert "15,9" in note
    assert "ResizeObservation" in note
    assert check(rf.Experiment(env=Spot, env_args={"shape": (84, 84, 3)}), steps=9).notes == []


def test_a_tiny_feature_that_is_not_normalised_gets_a_note():
    (note,) = report_of(TinyCue, algorithm={"normalize_observations": False}).notes
    assert "observation[0] reaches 1e-09, and is not normalised" in note


def test_progress_is_shown(monkeypatch):
    monkeypatch.setattr("reinforge.tools.check.command._SECONDS_BETWEEN_LINES", 0)
    assert "Playing: 2 of 3 steps" in command("check", "CartPole-v1", "--steps", "3").stderr
