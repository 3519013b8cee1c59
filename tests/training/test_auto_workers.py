import logging
import os
import threading
import time

import gymnasium as gym
import pytest
import torch
from gymnasium.envs.classic_control import CartPoleEnv

import reinforge as rf
from reinforge.training import devices
from reinforge.training.plan import auto_workers
from tests.combinations.envs import in_turns
from tests.support import descendants, quick, same_weights
from tests.toys import UsesGlobalRandomness

LONG = {"rollout_length": 32}


class Slow(CartPoleEnv):
    def step(self, action):
        time.sleep(0.002)
        return super().step(action)


@pytest.fixture(autouse=True)
def _two_cores(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "reinforge")
    monkeypatch.setattr(auto_workers, "usable_cores", lambda: 2)


def running_workers():
    return [process for process in descendants() if "import serve" in " ".join(process.cmdline())]


def processes_of(experiment):
    before = len(running_workers())
    with rf.Trainer(experiment) as trainer:
        trainer.iterate()
        return len(running_workers()) - before


@pytest.mark.parametrize(
    ("changes", "cores", "best"),
    [
        ({}, 1, 0),
        ({}, 8, 8),
        ({}, 200, 64),
        ({"num_envs": 9}, 8, 5),
        ({"steps": 4 * 64}, 8, 0),
        ({"step_seconds": 1e-5, "num_envs": 8}, 8, 4),
    ],
)
def test_the_processes_to_try_follow_from_the_envs_time_and_the_length_of_the_run(changes, cores, best):
    run = {"num_envs": 64, "steps": 10**7, "step_seconds": 0.01}
    assert auto_workers.processes_to_try(**run | changes, cores=cores) == best


@pytest.mark.slow
def test_auto_shares_slow_envs_with_a_worker_and_resumes_with_it_on_any_machine(monkeypatch, caplog):
    def experiment(workers):
        return quick(Slow, LONG, num_envs=3, steps=10**6, workers=workers, network={"memory": "gru"})

    with rf.Trainer(experiment(0)) as alone:
        alone.train(until=288)
    with rf.Trainer(experiment("auto")) as first:
        first.train(until=192)
    assert "steps the envs in 2 processes" in caplog.text
    monkeypatch.setattr(auto_workers, "usable_cores", lambda: 1)
    before = len(running_workers())
    with rf.Trainer.resume(first.run_dir) as helped:
        helped.train(until=288)
        assert len(running_workers()) == before + 1
    assert same_weights(alone.policies["default"], helped.policies["default"])
    assert rf.Run(first.run_dir).evaluate(episodes=1).lengths[0] > 5


@pytest.mark.slow
@pytest.mark.parametrize(("seconds", "workers"), [({0: 1.0, 2: 0.6}, 1), ({0: 1.0, 2: 0.95}, 0)])
def test_quick_envs_get_workers_only_if_a_trial_shows_a_gain(seconds, workers, monkeypatch):
    measure = auto_workers._Trial._rollout_seconds
    monkeypatch.setattr(auto_workers, "_CLEAR_CASE", 1)
    monkeypatch.setattr(auto_workers._Trial, "_rollout_seconds", lambda self, it: measure(self, it) and seconds[it])
    assert processes_of(quick(algorithm={"rollout_length": 128}, num_envs=16, steps=10**9, workers="auto")) == workers


@pytest.mark.parametrize(
    "settings",
    [
        {"env": Slow, "steps": 64},
        {"env": Slow, "num_envs": 1},
        {"env": lambda: gym.make_vec("CartPole-v1", 2)},
        {"env": "reinforge.presets.tensor_envs:CartPole"},
    ],
    ids=["short run", "one env", "vector env", "tensor env"],
)
def test_auto_starts_no_worker_where_none_can_help(settings):
    assert processes_of(quick(**{"steps": 10**8, "workers": "auto"} | settings)) == 0


@pytest.mark.slow
def test_auto_keeps_an_env_that_cannot_be_sent(caplog):
    lock = threading.Lock()
    assert processes_of(quick(lambda: lock and Slow(), steps=10**8, workers="auto")) == 0
    assert "since workers cannot: env: cannot be sent" in caplog.text


def test_auto_refuses_a_factory_that_its_trial_has_changed():
    made = []
    with pytest.raises(rf.SettingsError, match="such as a counter"):
        rf.Trainer(quick(lambda: made.append(0) or Slow(), steps=10**8, workers="auto"))


def test_auto_takes_an_env_whose_spaces_are_variables_of_its_module():
    arguments = {"observation": "discrete", "action": "box"}
    auto, plain = (rf.train(quick(in_turns, env_args=arguments, steps=64, workers=workers)) for workers in ("auto", 0))
    assert same_weights(auto.policy(), plain.policy())


def test_auto_starts_no_worker_for_envs_that_share_a_global_generator():
    class SlowAndGlobal(UsesGlobalRandomness):
        def step(self, action):
            time.sleep(0.002)
            return super().step(action)

    assert processes_of(quick(SlowAndGlobal, steps=10**8, workers="auto")) == 0


def test_auto_is_refused_where_it_cannot_apply():
    with pytest.raises(rf.SettingsError, match="workers: auto knows only this machine"):
        quick(workers="auto", cluster={"runners": 2})
    with pytest.raises(rf.SettingsError, match=r"^workers: should be a whole number from 0 up, or auto, but is 'all'"):
        quick(workers="all")


def test_pytorch_keeps_within_the_cpu_limit(monkeypatch):
    before = torch.get_num_threads()
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(devices, "usable_cores", lambda: 2)
    torch.set_num_threads(64)
    try:
        rf.Trainer(quick()).close()
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)
