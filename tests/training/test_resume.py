import json
import os
import signal
import subprocess
import time
from pathlib import Path

import gymnasium as gym
import pytest

import reinforge as rf
from reinforge.envs.gym import single
from tests.support import COMMAND, ENVIRONMENT, in_new_process, quick, same_weights, stop_halfway
from tests.toys import Counter, Unrepeatable, UsesGlobalRandomness

TIMINGS = ("steps_per_second", "collect_seconds", "update_seconds", "evaluate_seconds")


def untimed(run):
    return [{name: value for name, value in row.items() if name not in TIMINGS} for row in run.metrics]


@pytest.mark.slow
def test_ten_updates_equal_five_and_five_more_in_a_new_process():
    experiment = quick(algorithm={"learning_rate": {"start": 1e-3, "end": 0}})
    whole, folder = rf.train(experiment), stop_halfway(experiment)
    assert in_new_process("resume", folder).returncode == 0
    resumed = rf.Run(folder)
    assert same_weights(whole.policy(), resumed.policy())
    assert untimed(whole) == untimed(resumed)
    assert resumed.metrics[5]["learning_rate"] == pytest.approx(5e-4)


def native_vector():
    return gym.make_vec("CartPole-v1", 2, vectorization_mode="vector_entry_point")


@pytest.mark.parametrize(
    "settings",
    [
        {"env": "Pendulum-v1", "env_args": {"max_episode_steps": 25}},
        {"env": "FrozenLake-v1", "algorithm": {"name": "a2c"}},
        {"env": native_vector},
        {"env": UsesGlobalRandomness, "env_args": {"length": 1000}, "exact": False},
        {"engine": "eager", "evaluation": {"every": 64, "episodes": 2}},
    ],
    ids=["truncated", "discrete", "vector", "global", "eager"],
)
@pytest.mark.slow
def test_resume_is_exact_where_the_env_repeats(settings, caplog):
    settings = dict(settings)
    exact = settings.pop("exact", True)
    whole, resumed = rf.train(quick(**settings)), rf.resume(stop_halfway(quick(**settings)))
    assert same_weights(whole.policy(), resumed.policy()) == exact
    assert ("start anew" in caplog.text) != exact


@pytest.mark.parametrize("env", ["CartPole-v1", UsesGlobalRandomness])
@pytest.mark.slow
def test_the_same_seed_gives_the_same_run_and_another_seed_another(env):
    first, again, other = (rf.train(quick(env, seed=seed, steps=96)) for seed in (1, 1, 2))
    assert same_weights(first.policy(), again.policy())
    assert untimed(first) == untimed(again)
    assert not same_weights(first.policy(), other.policy())


@pytest.mark.slow
def test_episodes_that_do_not_repeat_start_anew(caplog):
    run = rf.resume(stop_halfway(quick(Unrepeatable, env_args={"length": 7})))
    assert "2 of 2 episodes in progress start anew" in caplog.text
    assert {row["episode_length"] for row in run.metrics} == {7}
    assert run.metrics[-1]["steps"] == 320


def test_an_episode_too_long_to_replay_starts_anew(caplog, monkeypatch):
    monkeypatch.setattr(single, "REPLAY_LIMIT", 10)
    rf.resume(stop_halfway(quick(Counter, env_args={"length": 500})))
    assert "2 of 2 episodes in progress start anew" in caplog.text


def test_schedules_stretch_to_a_new_total():
    run = rf.train(quick(algorithm={"learning_rate": {"start": 1e-3}}))
    longer = rf.resume(run.path, steps=640)
    assert longer.metrics[10]["learning_rate"] == pytest.approx(5e-4)
    assert longer.experiment.steps == longer.metrics[-1]["steps"] == 640
    with pytest.raises(rf.SettingsError, match="640 steps are done already"):
        rf.resume(run.path, steps=100)


def test_an_env_without_an_import_path_is_passed_again():
    folder = stop_halfway(quick(lambda: Counter()))
    with pytest.raises(rf.SettingsError, match=r"no import path.*env="):
        rf.resume(folder)
    with pytest.raises(rf.CheckpointError, match="not the one that 'default' was trained on"):
        rf.resume(folder, env="CartPole-v1")
    assert rf.resume(folder, env=lambda: Counter()).evaluate(2).returns == [3, 3]


def test_a_run_whose_env_raised_is_saved_and_goes_on(caplog):
    with pytest.raises(rf.EnvError, match=r"env 0, step 70: RuntimeError: the simulator fell over.*128"):
        rf.train(quick(Counter, env_args={"faults": {"70": "raise"}}, steps=192, run_dir="run"))
    assert [row["steps"] for row in rf.resume("run").metrics] == [32, 64, 96, 128, 160, 192]
    assert "episodes start anew" in caplog.text


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
@pytest.mark.slow
def test_a_signal_saves_a_checkpoint_first(number, code):
    words = ["train", "CartPole-v1", "--steps", "1e9", "--run-dir", "run"]
    process = subprocess.Popen(
        COMMAND + words,
        env=os.environ | ENVIRONMENT,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    try:
        metrics = Path("run/metrics.jsonl")
        while process.poll() is None and not (metrics.exists() and metrics.stat().st_size):
            time.sleep(0.05)
        process.send_signal(number)
        messages = process.communicate(timeout=120)[1]
    finally:
        process.kill()
    assert process.returncode == code
    assert "Traceback" not in messages
    steps = json.loads(metrics.read_text().splitlines()[-1])["steps"]
    assert [path.name for path in Path("run/checkpoints").iterdir()] == [str(steps)]


def test_edited_settings_score_the_best_checkpoint_again():
    watched = {"evaluation": {"every": 32, "episodes": 1}, "callbacks": [{"name": "no_improvement", "evaluations": 2}]}
    run = rf.train(quick(Counter, env_args={"length": 5}, steps=32, engine="eager", **watched))
    config = run.path / "config.yaml"
    config.write_text(config.read_text().replace("length: 5", "length: 2"))
    assert rf.resume(run.path, steps=640).metrics[-1]["steps"] == 128
    assert (run.path / "checkpoints/best-128").is_dir()


class Fading(Counter):
    """Each step pays what the class says."""

    wage = 1.0

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.wage, *rest


def test_a_best_checkpoint_that_is_still_better_outlasts_edited_settings(monkeypatch):
    run = rf.train(quick(Fading, evaluation={"episodes": 1}, steps=32, engine="eager"))
    config = run.path / "config.yaml"
    config.write_text(config.read_text().replace("episodes: 1", "episodes: 2"))
    with rf.Trainer.resume(run.path, steps=64) as trainer:
        monkeypatch.setattr(Fading, "wage", 0.5)
        assert trainer.iterate()["evaluation_return"] == 1.5
    assert (run.path / "checkpoints/best-32").is_dir()
