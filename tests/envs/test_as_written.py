"""Envs with the habits that people's own have. Each gives the right result, or is refused with the way out."""

import collections
import importlib
import itertools
import os
import random
import subprocess
import sys
import types
from collections import deque
from dataclasses import replace
from datetime import date, timedelta
from pathlib import Path
from types import SimpleNamespace

import ale_py
import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from pettingzoo import ParallelEnv

import reinforge as rf
from reinforge.envs import EnvSource, copies
from reinforge.envs.lasting import plain_state
from reinforge.envs.layers import is_users_module
from reinforge.envs.module_state import ModuleState
from reinforge.presets import tensor_envs
from tests import plant
from tests.games import Spaces, Turns, number
from tests.support import quick, runner_for, same_weights, stop_halfway, transitions, watch_tables
from tests.tensor_toys import IsaacCue
from tests.toys import Counter, Cue, SharedCue, Tiers

gym.register_envs(ale_py)


def first_table(experiment):
    with rf.Trainer(experiment) as trainer:
        tables = watch_tables(trainer)
        trainer.iterate()
    return tables[0]


class ByLargest(gym.ObservationWrapper):
    largest = 1e-6

    def observation(self, observation):
        self.largest = max(self.largest, abs(observation).max())
        return observation / self.largest


class ByConstants(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.mean, self.std, self.count = 1, 2, 100

    def observation(self, observation):
        return (observation - self.mean) / self.std


class ByLargestOfEpisode(ByLargest):
    def reset(self, **arguments):
        self.largest = 1e-6
        return super().reset(**arguments)


@pytest.mark.parametrize("wrapper", [ByConstants, ByLargestOfEpisode])
def test_a_wrapper_that_keeps_nothing_of_earlier_episodes_is_fine(wrapper):
    assert rf.train(quick(Counter, wrappers=wrapper, steps=32)).evaluate(2).returns == [3, 3]


@pytest.mark.parametrize(
    "settings",
    [
        {"wrappers": ["NormalizeObservation", "RecordEpisodeStatistics"]},
        {"wrappers": ByLargest},
        {"env": lambda: gym.wrappers.NormalizeObservation(Cue())},
        {"env": lambda: gym.wrappers.NormalizeReward(Cue())},
        {"env": lambda: gym.wrappers.vector.NormalizeObservation(SyncVectorEnv([Cue] * 2))},
        {"env": lambda: SyncVectorEnv([lambda: gym.wrappers.NormalizeObservation(Cue())] * 2)},
        {"evaluation": {"env": lambda: gym.wrappers.NormalizeObservation(Cue())}},
    ],
)
def test_a_layer_with_running_statistics_is_refused(settings):
    with pytest.raises(rf.SettingsError, match=r"keeps running statistics.*algorithm\.normalize_observations"):
        rf.Trainer(quick(**{"env": Cue} | settings))


class Masked(Counter):
    def __init__(self, also_in_info=False):
        super().__init__()
        self.observation_space = spaces.Dict(time=self.observation_space, action_mask=spaces.MultiBinary(2))
        self.info = {"action_mask": [0, 1]} if also_in_info else {}

    def observe(self):
        return {"time": super().observe(), "action_mask": np.array([0, 1], np.int8)}

    def reset(self, **arguments):
        return super().reset(**arguments)[0], self.info

    def step(self, action):
        assert action == 1
        return *super().step(action)[:4], self.info


@pytest.mark.parametrize(
    "settings",
    [
        {"env": Masked, "wrappers": "FlattenObservation"},
        {"env": lambda: gym.wrappers.FilterObservation(Masked(), ["time"])},
        {"env": "classic/tictactoe-v3", "wrappers": "FlattenObservation"},
    ],
)
def test_a_wrapper_that_hides_the_mask_is_refused(settings):
    with pytest.raises(rf.SettingsError, match="hides the action mask"):
        rf.Trainer(quick(**settings))


def test_a_flattened_observation_is_fine_if_the_info_has_the_mask():
    run = rf.train(quick(Masked, env_args={"also_in_info": True}, wrappers="FlattenObservation", steps=32))
    assert run.metrics[-1]["episode_return"] == 3


class Swapping(gym.ActionWrapper):
    def action(self, action):
        return 1 - action


class MaskedByMethod(Counter):
    def action_masks(self):
        return [False, True]


@pytest.mark.parametrize("env", [Masked, MaskedByMethod])
def test_a_wrapper_that_renumbers_actions_without_their_mask_is_refused(env):
    with pytest.raises(rf.SettingsError, match="Swapping changes the actions but not their mask"):
        rf.Trainer(quick(env, wrappers=Swapping))


def test_such_a_wrapper_is_fine_with_a_mask_of_its_own():
    class Both(Swapping):
        def action_masks(self):
            return self.env.action_masks()[::-1]

    assert not first_table(quick(MaskedByMethod, wrappers=Both))["action"].any()


class Simulator:
    time = 0


class SharedClock(Cue):
    """Twenty steps that pay 1 each, on a clock that all copies share. Only the episode's end shows it."""

    def reset(self, **arguments):
        Simulator.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        Simulator.time += 1
        return np.zeros(1, np.float32), 1.0, Simulator.time >= 20, False, {}


class SharedFile(Counter):
    def observe(self):
        with open("state.txt", "a+") as file:
            file.truncate(self.time and file.tell())
            file.write("x")
            return number(file.tell())


class SharedBoard(Spaces, ParallelEnv):
    possible_agents = ["a", "b"]
    board = []

    def reset(self, seed=None, options=None):
        self.board.clear()
        self.agents = list(self.possible_agents)
        return dict.fromkeys(self.agents, number(0)), {}

    def step(self, actions):
        self.board.append(actions)
        over = dict.fromkeys(actions, len(self.board) >= 9)
        return dict.fromkeys(actions, number(len(self.board))), dict.fromkeys(actions, 1), over, {}, {}


@pytest.mark.parametrize("env", [SharedClock, SharedCue, SharedFile, SharedBoard])
def test_copies_that_share_a_simulator_are_refused(env):
    with pytest.raises(rf.EnvError, match="setting `workers` to `num_envs`"):
        rf.Trainer(quick(env))


def test_one_pause_of_the_machine_does_not_hide_a_shared_simulator(monkeypatch):
    moments = itertools.chain([0], itertools.count(5, 0.001))
    monkeypatch.setattr(copies, "time", types.SimpleNamespace(monotonic=moments.__next__))
    with pytest.raises(rf.EnvError, match="disturb each other"):
        rf.Trainer(quick(SharedClock))


@pytest.mark.slow
def test_they_are_refused_in_one_worker_and_right_in_a_worker_each():
    with pytest.raises(rf.EnvError, match="disturb each other"):
        rf.Trainer(quick(SharedClock, workers=1))
    assert rf.train(quick(SharedClock, workers=2, steps=64)).metrics[-1]["episode_return"] == 20


def test_an_evaluation_that_would_share_the_only_envs_simulator_is_refused():
    with pytest.raises(rf.EnvError, match="set workers=1"):
        rf.Trainer(quick(SharedClock, num_envs=1, evaluation={}))


def test_an_env_that_can_share_nothing_takes_no_extra_step_or_reset():
    class Tidy(Counter):
        def reset(self, **arguments):
            os.mkdir(f"reset-{id(self)}")
            return super().reset(**arguments)

    rf.Trainer(quick(Tidy)).close()
    assert len([name for name in os.listdir() if name.startswith("reset-")]) == 2


def test_the_trial_of_an_env_that_shares_only_data_leaves_its_counts_alone():
    made, steps = [], []

    class Priced(Counter):
        def step(self, action):
            steps.append(action)
            return super().step(action)

    rf.Trainer(quick(lambda: made.append(Priced()) or made[-1])).close()
    assert steps
    assert [(env.clock, env.received) for env in made] == [(0, [])] * 2


def test_that_trial_leaves_the_runs_random_numbers_alone():
    steps = []

    class Logged(Counter):
        def step(self, action):
            steps.append(action)
            return super().step(action)

    plain, tried = (rf.train(quick(env, steps=32, seed=3)).policy() for env in (Counter, Logged))
    assert len(steps) > 32
    assert same_weights(plain, tried)


class SeedsItself(Cue):
    def __init__(self, source):
        np.random.seed(0)
        generators = {"np_random": np.random.default_rng(0), "legacy": np.random.RandomState(0)}
        self.generator = (generators | {"python": random.Random(0), "global": None})[source]

    def reset(self, **arguments):
        self.time = 0
        return self.observe(), {}

    def observe(self):
        self.cue = (self.generator or np.random).random() - 0.5
        return self.show(self.cue)


@pytest.mark.parametrize(
    ("source", "workers"),
    [("np_random", 0), ("legacy", 0), ("python", 0), pytest.param("global", 2, marks=pytest.mark.slow)],
)
def test_copies_that_seed_themselves_play_different_episodes(source, workers):
    tables = [first_table(quick(SeedsItself, env_args={"source": source}, workers=workers, seed=s)) for s in (0, 1)]
    cues = np.concatenate([table["observation"].ravel() for table in tables])
    assert len(set(cues.tolist())) == len(cues)


@pytest.mark.parametrize("source", ["np_random", "legacy", "python"])
@pytest.mark.parametrize("steps", [64, 16])
def test_an_env_with_a_generator_of_its_own_resumes_exactly(source, steps):
    experiment = quick(SeedsItself, {"rollout_length": 4}, env_args={"source": source}, steps=steps)
    assert same_weights(rf.train(experiment).policy(), rf.resume(stop_halfway(experiment)).policy())


def test_copies_that_all_walk_through_the_same_data_are_refused():
    class Walks(Counter):
        day = 0

        def observe(self):
            self.day += self.time == 0
            return number(self.day * 7 % 11)

    with pytest.raises(rf.EnvError, match="all play the same episodes"):
        rf.train(quick(Walks))
    assert rf.train(quick(Walks, num_envs=1, steps=64)).metrics[-1]["episode_return"] == 3


@pytest.mark.slow
@pytest.mark.parametrize("workers", [2, "auto"])
def test_workers_see_what_the_script_has_set_in_its_modules(workers, monkeypatch):
    monkeypatch.setattr("reinforge.training.plan.auto_workers._Trial.best_processes", lambda *_: 2)
    monkeypatch.setattr("reinforge.training.plan.auto_workers.usable_cores", lambda: 2)
    monkeypatch.setattr(plant, "PRICE", 5)
    monkeypatch.setattr(plant.Plant, "bonus", 30)
    monkeypatch.setattr(plant.TARIFF, "fee", 0.5)
    row = rf.train(quick(plant.Plant, workers=workers, steps=32, evaluation={"episodes": 2})).metrics[-1]
    assert row["episode_return"] == row["evaluation_return"] == 34.5


@pytest.mark.parametrize(
    ("name", "value", "is_carried"),
    [
        ("OUTSIDE_TEMP", 5, True),
        ("TEMP_RANGE", {"day": (18, 25)}, True),
        ("PROCESS_NOISE", 0.1, True),
        ("PID_GAINS", (2, 1, 0), True),
        ("PID", (1, 0.1, 0), True),
        ("pid", {"p": 2, "i": 1}, True),
        ("PID", np.ones(3), True),
        ("pipe_fd", (3, 4), False),
        ("PORT_CAPACITY", 10, True),
        ("TEMP_DIR", "/tmp/run", False),
        ("tmp_files", [Path("a/b")], False),
        ("SERVER_PORT", 8000, False),
        ("client_id", 0, False),
        ("_pid", 77, False),
        ("fd_read", 3, False),
    ],
)
def test_only_the_handles_of_a_process_are_left_out_of_workers_and_checkpoints(name, value, is_carried, monkeypatch):
    monkeypatch.setattr(plant, name, value, raising=False)
    assert ((plant.__name__, "", name) in ModuleState.of([plant.Plant]).values) == is_carried
    env = Counter()
    setattr(env, name, value)
    assert (f"0.{name}" in plain_state(env)) == is_carried


WIRED = """
import os
from dataclasses import dataclass

PORT = 80
CLIENT = None
PID = os.getpid()

@dataclass
class Link:
    port: int = 80

LINK = Link()

def connect():
    global CLIENT
    CLIENT = 3
"""


def test_a_package_that_was_installed_beside_the_users_code_is_not_the_users(monkeypatch, tmp_path):
    for name in ("bought", "home_made"):
        Path(f"{name}.py").touch()
    Path("bought-1.0.dist-info").mkdir()
    Path("bought-1.0.dist-info/RECORD").write_text("bought.py,sha256=0,0\n")
    monkeypatch.syspath_prepend(tmp_path)
    modules = [importlib.import_module(name) for name in ("bought", "home_made")]
    assert [is_users_module(module.__name__) for module in modules] == [False, True]


def test_a_constant_that_only_the_script_changes_reaches_workers_whatever_its_name(monkeypatch, tmp_path):
    (tmp_path / "wired.py").write_text(WIRED)
    monkeypatch.syspath_prepend(tmp_path)
    wired = importlib.import_module("wired")
    wired.PORT = wired.LINK.port = 5000
    wired.connect()
    state = ModuleState.of([wired.connect])
    del sys.modules["wired"]
    fresh = importlib.import_module("wired")
    fresh.PID = 1
    state.apply()
    del sys.modules["wired"]
    assert (fresh.PORT, fresh.LINK.port, fresh.CLIENT, fresh.PID) == (5000, 5000, None, 1)


PLUGGED = """
import os
from types import SimpleNamespace
import gymnasium as gym

PORT = int(os.environ.get("SIMULATOR_PORT", 80))
LINK = SimpleNamespace(control_port=80)
DATA_PORT = 80
OWN_PORT = os.getpid()
CLIENT = None

def configure(port):
    global DATA_PORT
    DATA_PORT = port

class Plugged(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)

    def __init__(self):
        self.control_port = LINK.control_port

    def reset(self, seed=None, options=None):
        return 0, {}

    def step(self, action):
        own = OWN_PORT == CLIENT == os.getpid()
        return 0, 0, True, False, {"port": PORT, "control": self.control_port, "data": DATA_PORT, "own": own}
"""
PLUGGING = """
import os
import reinforge as rf
import plugged

def make():
    if plugged.CLIENT is None:
        plugged.CLIENT = os.getpid()
    return plugged.Plugged()

def main():
    plugged.PORT = len("a")
    plugged.LINK.control_port = 2
    plugged.configure(3)
    make()
    run = rf.train(env=make, workers=1, num_envs=1, steps=4, algorithm={"rollout_length": 4}, engine="eager")
    print([run.metrics[-1][f"info/{name}"] for name in ("port", "control", "data", "own")])

if __name__ == "__main__":
    main()
"""


@pytest.mark.slow
def test_a_port_reaches_workers_if_the_script_has_set_it_and_is_otherwise_their_own():
    Path("plugged.py").write_text(PLUGGED)
    Path("script.py").write_text(PLUGGING)
    printed = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, timeout=300)
    assert "[1.0, 2.0, 3.0, 1.0]" in printed.stdout, printed.stdout + printed.stderr


def test_a_port_that_a_notebook_has_set_reaches_the_workers_of_its_sweeps(monkeypatch, tmp_path):
    (tmp_path / "plugged.py").write_text(PLUGGED)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("reinforge.envs.module_state._RECEIVED", set())
    plugged = importlib.import_module("plugged")
    with monkeypatch.context() as notebook:
        notebook.setattr(sys.modules["__main__"], "In", ["", "plugged.PORT = 1"], raising=False)
        sent = ModuleState.of([plugged.Plugged])
    replace(sent, process=0).apply_once()
    passed_on = ModuleState.of([plugged.Plugged])
    del sys.modules["plugged"]
    assert ("plugged", "", "PORT") in passed_on.values and ("plugged", "", "OWN_PORT") not in passed_on.values


class Sacrifice(Spaces, ParallelEnv):
    """The scout terminates after one step, and the game after six. The scout is paid only then, for its action."""

    possible_agents = ["scout", "base"]

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, list(self.possible_agents)
        return dict.fromkeys(self.agents, number(0)), {}

    def step(self, actions):
        self.time += 1
        if "scout" in actions:
            self.choice = actions["scout"]
        over = {agent: agent == "scout" or self.time == 6 for agent in actions}
        self.agents = [agent for agent in actions if not over[agent]]
        rewards = {"scout": 1 + 9.0 * self.choice} if self.time == 6 else {}
        return dict.fromkeys(actions, number(self.time)), rewards, over, {}, {}


def test_a_reward_after_an_agents_termination_goes_to_its_last_action():
    with rf.Trainer(quick(Sacrifice, {"rollout_length": 4}, num_envs=1, policies={"base": "random"})) as trainer:
        tables = watch_tables(trainer)
        for _ in range(6):
            trainer.iterate()
    steps = [step for table in tables for step in transitions(table)]
    actions = np.concatenate([table["action"][table.trainable].ravel() for table in tables])
    assert steps == [(0, 1 + 9 * action, 1, True) for action in actions]
    assert len(steps) == 4


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_a_late_reward_is_learned_from_and_resumes_exactly(workers):
    experiment = quick(Sacrifice, {"learning_rate": 1e-2}, steps=640, workers=workers)
    run = rf.train(experiment)
    assert run.evaluate(2).by_agent["scout"] == 10
    assert same_weights(run.policy("scout"), rf.resume(stop_halfway(experiment)).policy("scout"))


class Shrinks(Counter):
    def __init__(self, how):
        super().__init__(action_space=spaces.Discrete(10))
        self.how = how

    def reset(self, **arguments):
        if self.clock and self.how == "assigned":
            self.action_space = spaces.Discrete(1)
        elif self.clock:
            self.action_space.n = 1
        return super().reset(**arguments)


@pytest.mark.parametrize("how", ["assigned", "in place"])
def test_a_new_action_space_is_an_error(how):
    with pytest.raises(rf.EnvError, match=r"action_space has changed from Discrete\(10\) to Discrete\(1\)"):
        rf.train(quick(Shrinks, env_args={"how": how}))


def test_a_new_action_space_of_an_agent_is_an_error():
    class Grows(Sacrifice):
        def step(self, actions):
            self.actions = spaces.Discrete(3)
            return super().step(actions)

    with pytest.raises(rf.EnvError, match="action_space has changed"):
        rf.train(quick(Grows))


class PastTheEnd(Counter):
    def __init__(self, last=3, truncate=False):
        super().__init__(truncate=truncate)
        self.observation_space, self.last = spaces.Discrete(3), last

    def observe(self):
        return self.time if self.time < 3 else self.last


@pytest.mark.parametrize(
    "env",
    [
        PastTheEnd,
        lambda: PastTheEnd(last="done"),
        lambda: Counter(faults={3: "nan observation"}),
        *(lambda m=mode: VectorWrapper(SyncVectorEnv([PastTheEnd] * 2, autoreset_mode=m)) for mode in AutoresetMode),
    ],
)
def test_the_observation_after_a_termination_may_lie_outside_its_space(env):
    assert rf.train(quick(env, steps=32)).metrics[-1]["episode_return"] == 3


def test_the_observation_after_a_truncation_may_not():
    with pytest.raises(rf.EnvError, match="observation is 3, which is outside"):
        rf.train(quick(PastTheEnd, env_args={"truncate": True}))


class SimpleStation:
    def __init__(self):
        self.day = date(2026, 1, 1)


class Teacher:
    def __init__(self):
        self.recent = deque(maxlen=3)
        self.by_level = {0: np.zeros(2)}
        self.visits = collections.Counter()
        self.stations = [SimpleStation()]


class Curriculum(Counter):
    """Pays its level, which rises every 30 of its own steps."""

    def __init__(self):
        super().__init__()
        self.teacher = Teacher()

    def reset(self, **arguments):
        self.level = self.clock // 30
        self.teacher.recent.append(self.level)
        self.teacher.visits[self.level] += 1
        self.teacher.stations[0].day += timedelta(1)
        self.teacher.by_level.setdefault(self.level, np.zeros(2))[0] += 1
        return super().reset(**arguments)

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.level, *rest


class RisingGame(Sacrifice):
    games = 0

    def reset(self, seed=None, options=None):
        self.games += 1
        return super().reset()

    def step(self, actions):
        observations, _, *rest = super().step(actions)
        return observations, {"base": self.games // 5}, *rest


@pytest.mark.parametrize(
    "settings",
    [
        {"env": Curriculum},
        {"env": RisingGame},
        {"env": lambda: VectorWrapper(SyncVectorEnv([Curriculum] * 2))},
        pytest.param({"env": Curriculum, "workers": 1}, marks=pytest.mark.slow),
    ],
    ids=["single", "game", "vector", "workers"],
)
def test_a_curriculum_is_at_the_same_level_after_a_resume(settings):
    experiment = quick(**settings)
    whole = rf.train(experiment).metrics[-1]
    resumed = rf.resume(stop_halfway(experiment), env=settings["env"]).metrics[-1]
    assert resumed["episode_return"] == whole["episode_return"] > 9


class Iterating(Counter):
    """Pays the number of its day, which comes from an iterator."""

    def __init__(self, kind):
        super().__init__(length=4)
        self.days = {"cycle": itertools.cycle(range(99)), "generator": (day for day in range(99))}[kind]

    def reset(self, **arguments):
        self.day = next(self.days)
        return super().reset(**arguments)

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.day, *rest


@pytest.mark.parametrize("kind", ["cycle", "generator"])
@pytest.mark.parametrize("length", [16, 15], ids=["between episodes", "within one"])
def test_an_iterator_over_the_data_goes_on_after_a_resume(kind, length):
    experiment = quick(Iterating, {"rollout_length": length}, env_args={"kind": kind}, num_envs=1, steps=4 * length)
    whole, resumed = rf.train(experiment), rf.resume(stop_halfway(experiment))
    assert resumed.metrics[-1]["episode_return"] == whole.metrics[-1]["episode_return"]
    assert same_weights(whole.policy(), resumed.policy())


class Fragile(Curriculum):
    """Fails once, in its hundredth step."""

    def step(self, action):
        if self.clock == 99 and not os.path.exists("failed"):
            os.mkdir("failed")
            raise RuntimeError("the simulator fell over")
        return super().step(action)


def test_a_curriculum_keeps_its_level_after_an_error_in_the_env():
    with pytest.raises(rf.EnvError, match="fell over"):
        rf.train(quick(Fragile, num_envs=1, steps=192, checkpoint_every=96, run_dir="run"))
    with rf.Trainer.resume("run") as trainer:
        tables = watch_tables(trainer)
        trainer.train()
    assert tables[-1]["reward"].max() == 6


@pytest.mark.parametrize("env", [Counter, Turns, lambda: SyncVectorEnv([Counter])], ids=["single", "game", "vector"])
def test_after_an_error_the_first_episode_is_whole_although_the_env_was_saved_within_one(env):
    before, after = runner_for(env), runner_for(env)
    before.collect(2)
    before.state_dict()
    after.load_state_dict(before.state_dict(episodes=False))
    assert [episode.length for episode in after.collect(4).episodes] == [3]


@pytest.mark.parametrize("env", ["CartPole-v1", tensor_envs.CartPole])
def test_after_an_error_the_runs_first_episodes_are_not_played_again(env):
    before, after = runner_for(env), runner_for(env)
    first = before.collect(30).tables["default"]["observation"][0]
    after.load_state_dict(before.state_dict(episodes=False))
    assert first not in after.collect(1).tables["default"]["observation"]


def with_newer_tiers(workers, **settings):
    """Returns a trainer whose checkpoint is newer than the `base` that was set, but older than the `tiers`."""
    trainer = rf.Trainer(quick(Tiers, num_envs=1, workers=workers, engine="eager", **settings))
    trainer.set_env(base=5, tiers=[1])
    trainer.iterate()
    trainer.save()
    trainer.set_env(tiers=[2])
    trainer.iterate()
    return trainer


def next_pay(trainer):
    tables = watch_tables(trainer)
    trainer.iterate()
    return {reward for _, reward, _, _ in transitions(tables[0])}


def test_after_an_error_each_attribute_has_its_newest_known_value():
    with with_newer_tiers(workers=0) as trainer, pytest.raises(rf.EnvError, match="fell over"):
        os.mkdir("fail")
        trainer.iterate()
    with rf.Trainer.resume(trainer.run_dir) as trainer:
        assert next_pay(trainer) == {12}


@pytest.mark.slow
def test_a_workers_attributes_have_their_newest_known_values_after_it_fails():
    with with_newer_tiers(workers=1) as trainer:
        os.mkdir("fail")
        assert next_pay(trainer) == {12}
        # The last checkpoint finds it dead.
        trainer._loop.stages.collector.runner.env._workers[0].process.kill()
    with rf.Trainer.resume(trainer.run_dir) as trainer:
        assert next_pay(trainer) == {12}


@pytest.mark.slow
def test_after_an_error_a_worker_that_missed_the_last_checkpoint_has_the_newest_attributes():
    with with_newer_tiers(workers=1, max_restarts=1) as trainer:
        trainer._loop.stages.collector.runner.env._workers[0].process.kill()
        trainer.save()
        trainer.iterate()
        os.mkdir("fail")
        with pytest.raises(rf.EnvError, match="fell over"):
            trainer.iterate()
    with rf.Trainer.resume(trainer.run_dir) as trainer:
        assert next_pay(trainer) == {12}


def test_an_attribute_that_is_set_after_the_last_checkpoint_is_saved_on_closing():
    with rf.Trainer(quick(Counter, engine="eager")) as trainer:
        trainer.train(until=32)
        trainer.set_env(length=8)
    with rf.Trainer.resume(trainer.run_dir) as trainer:
        tables = watch_tables(trainer)
        trainer.iterate()
    assert tables[0]["observation"].max() == 8


def test_an_attribute_that_the_env_has_put_back_to_its_first_value_stays_so_on_resuming():
    class Boosted(Counter):
        def __init__(self):
            super().__init__()
            self.boost = 0

        def step(self, action):
            self.boost = 0
            return super().step(action)

    before, after = runner_for(Boosted), runner_for(Boosted)
    before.env.configure({"boost": 3})
    after.env.configure({"boost": 3})
    before.collect(3)
    after.load_state_dict(before.state_dict())
    assert after.env._envs[0].boost == 0


class Tolled(Counter):
    """Its first step pays `prize`, and each step costs `price`."""

    prize = 1
    price = 1

    def step(self, action):
        observation, _, terminated, truncated, _ = super().step(action)
        return observation, self.prize * (self.time == 1), terminated, truncated, {"cost": self.price}


def resumed_within_an_episode(env, **attributes):
    before, after = runner_for(env), runner_for(env)
    before.collect(2)
    before.env.configure(attributes)
    after.env.configure(attributes)
    after.load_state_dict(before.state_dict())
    return after


TOLLED = pytest.mark.parametrize(
    "env", [Tolled, lambda: VectorWrapper(SyncVectorEnv([Tolled]))], ids=["single", "vector"]
)


@TOLLED
def test_an_episode_whose_replay_gives_another_return_is_followed_by_a_new_game(env):
    rollout = resumed_within_an_episode(env, prize=5).collect(3)
    assert transitions(rollout.tables["default"]) == [(0, 5, 1, False), (1, 0, 2, False), (2, 0, 3, True)]
    assert [episode.game for episode in rollout.episodes] == [1]


@TOLLED
def test_a_resumed_episode_keeps_the_costs_that_it_had(env):
    (episode,) = resumed_within_an_episode(env, price=5).collect(1).episodes
    assert episode.totals == {"cost": 1 + 1 + 5}


@pytest.mark.slow
def test_a_replaced_workers_curriculum_goes_on_from_the_last_checkpoint():
    with rf.Trainer(quick(Fragile, num_envs=1, workers=1, steps=192, checkpoint_every=96)) as trainer:
        tables = watch_tables(trainer)
        trainer.train()
    assert tables[-1]["reward"].max() == 6


def test_what_an_envs_helpers_hold_comes_back_with_its_types():
    made = []

    def make():
        made.append(Curriculum())
        return made[-1]

    rf.Trainer.resume(stop_halfway(quick(make, num_envs=1, steps=160)), env=make).close()
    before, after = (env.teacher for env in made)
    assert (after.recent, after.recent.maxlen) == (before.recent, 3)
    assert (after.visits, after.stations[0].day) == ({0: 10, 1: 10, 2: 7}, date(2026, 1, 28))
    assert {level: counts.tolist() for level, counts in after.by_level.items()} == {0: [10, 0], 1: [10, 0], 2: [7, 0]}


def test_a_wrapped_vector_env_keeps_the_final_observation_of_an_env_that_reuses_its_array():
    def make():
        return VectorWrapper(SyncVectorEnv([lambda: Counter(2, True, reuse=True)], autoreset_mode="SameStep"))

    assert transitions(runner_for(make).collect(2).tables["default"]) == [(0, 1, 1, False), (1, 1, 2, False)]


def test_training_names_an_observation_outside_its_bounds(caplog):
    class Large(Counter):
        def observe(self):
            return 1000 * super().observe()

    rf.train(quick(Large, steps=64))
    assert caplog.text.count("observation[0] was 2000, outside its declared bounds [-1000, 1000]") == 1


def test_episodes_that_are_all_truncated_after_one_step_are_refused():
    with pytest.raises(rf.EnvError, match="A task of one step should end as terminated"):
        rf.train(quick(Counter, env_args={"length": 1, "truncate": True}))


def test_a_turn_based_env_whose_rewards_pile_up_is_refused():
    class Forgetful(Turns):
        def step(self, action):
            before = self._cumulative_rewards.get(mover := self.agent_selection)
            super().step(action)
            if action is not None:
                self._cumulative_rewards[mover] += before

    script = [("x", {"x": 1}), ("o", {})] * 3
    with pytest.raises(rf.EnvError, match=r"last\(\) gave x the reward 2, but `rewards` had given it 1"):
        rf.train(quick(Forgetful, env_args={"script": script}))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gym.make_vec("ALE/SpaceInvaders-v5", 2), "reward_clipping=False"),
        (lambda: gym.make_vec("ALE/SpaceInvaders-v5", 2, reward_clipping=False, episodic_life=True), "at each life"),
        (lambda: gym.wrappers.ClipReward(gym.make("ALE/SpaceInvaders-v5"), -1, 1), "ClipReward clips rewards"),
        (
            lambda: gym.wrappers.AtariPreprocessing(gym.make("ALE/Pong-v5", frameskip=1), terminal_on_life_loss=True),
            "at each life",
        ),
    ],
)
def test_an_atari_env_whose_returns_are_not_the_score_is_refused(make, message):
    with pytest.raises(rf.SettingsError, match=message):
        EnvSource(make, {}).open(1, 0)


@pytest.mark.parametrize(
    "env", ["ALE/Backgammon-v5", "ALE/VideoCheckers-v5", lambda: gym.make_vec("ALE/Pong-v5", 1, reward_clipping=False)]
)
def test_atari_envs_that_can_be_made(env):
    adapter = EnvSource(env, {}).open(1, 0)
    assert adapter.start().ready[0].columns["observation"].shape == (1, 4, 84, 84)
    adapter.close()


def test_a_game_that_samples_its_own_chance_follows_the_seed():
    def deals(seed):
        rows = EnvSource("open_spiel:negotiation", {}).open(16, seed).start().ready[0]
        return [row.tobytes() for row in rows.columns["observation/observation"]]

    assert deals(0) == deals(0) != deals(1)
    assert len(set(deals(0))) == 16


def test_a_time_out_is_terminal_if_the_horizon_is_finite():
    class Finite(IsaacCue):
        cfg = SimpleNamespace(is_finite_horizon=True)

    table = first_table(quick(Finite, {"rollout_length": 4}))
    assert table["terminated"][table["last"]].tolist() == [True, True]
