"""How an env is found, and what its constructor is given."""

import functools
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch

import reinforge as rf
from reinforge.envs import EnvSource
from tests.support import command, in_new_process, quick, same_weights, stop_halfway
from tests.toys import Counter, Cue, Device, Port, RacedDevice


class Configured(Counter):
    def __init__(self, env_config):
        super().__init__(env_config.get("length", 2))
        self.config = env_config


@pytest.mark.parametrize(
    ("arguments", "length"),
    [({}, 2), ({"length": 4}, 4), ({"env_config": {"length": 5}}, 5), ({"env_config": {"length": 5}, "length": 6}, 6)],
)
def test_an_env_that_takes_one_dict_gets_env_args_as_that(arguments, length):
    assert rf.train(quick(Configured, env_args=arguments, steps=32)).evaluate(1).lengths == [length]


def test_a_dict_that_is_nested_under_its_name_stays_a_plain_one():
    assert type(EnvSource(Configured, {"env_config": {"length": 5}}).make().config) is dict


def test_a_registered_env_gets_its_dict_beside_the_time_limit_and_its_number():
    gym.register("Configured-v0", Configured, kwargs={"env_config": {"colour": "red"}})
    env = EnvSource("Configured-v0", {"length": 9, "max_episode_steps": 4}).make(3)
    assert env.unwrapped.config == {"colour": "red", "length": 9}
    assert (env.spec.max_episode_steps, env.unwrapped.config.worker_index) == (4, 3)


@pytest.mark.slow
def test_a_package_may_register_its_ids_in_a_function(monkeypatch):
    lines = ["import gymnasium", "def register_envs():", "    gymnasium.register('Late/Cue-v0', 'tests.toys:Cue')"]
    Path("late.py").write_text("\n".join(lines))
    monkeypatch.syspath_prepend(Path.cwd())
    with pytest.raises(rf.SettingsError, match="as in package:Late/Cue-v0"):
        rf.train("Late/Cue-v0")
    assert rf.train(quick("late:Late/Cue-v0", steps=32)).evaluate(1).lengths == [10]
    with pytest.raises(rf.SettingsError, match=r"late registers no env named 'Late/Que-v0'.*'late:Late/Cue-v0'"):
        rf.train("late:Late/Que-v0")


def test_an_installed_package_is_suggested_and_its_declared_function_is_called(monkeypatch):
    files = {
        "tinygames/__init__.py": "",
        "tinygames/ids.py": "import gymnasium\ndef add():\n    gymnasium.register('tiny-cue-v0', 'tests.toys:Cue')",
        "tinygames-1.dist-info/METADATA": "Name: tinygames\nVersion: 1",
        "tinygames-1.dist-info/entry_points.txt": "[gymnasium.envs]\nTiny = tinygames.ids:add",
    }
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    monkeypatch.syspath_prepend(Path.cwd())
    with pytest.raises(rf.SettingsError, match="as in tinygames:tiny-cue-v0"):
        rf.train("tiny-cue-v0")
    assert isinstance(EnvSource("tinygames:tiny-cue-v0", {}).make().unwrapped, Cue)


def test_a_decorator_may_supply_and_take_arguments():
    def make(length):
        return Counter(length)

    decorated = functools.wraps(make)(lambda halves=4: make(2 * halves))
    assert [EnvSource(decorated, it).make().length for it in ({}, {"halves": 1})] == [8, 2]


@pytest.mark.parametrize(
    ("methods", "advice"),
    [
        ({"reset": lambda self: 0}, r"GymV21CompatibilityV0\]. That calls the env's method seed"),
        ({"reset": lambda self, seed, return_info: 0, "seed": None}, r"GymV21CompatibilityV0\]$"),
        ({"reset": lambda self, seed, options: 0}, r"GymV26CompatibilityV0\]$"),
    ],
)
def test_an_env_of_the_gym_package_is_told_the_converter_for_its_api(methods, advice):
    with pytest.raises(rf.SettingsError, match=advice):
        rf.train(type("Env", (), {"__module__": "gym.core", **methods}))


def test_an_id_of_the_gym_package_is_named_as_such(monkeypatch):
    monkeypatch.setitem(sys.modules, "gym", SimpleNamespace(envs=SimpleNamespace(registry={"Old-v0": None})))
    with pytest.raises(rf.SettingsError, match=r"returns gym.make\('Old-v0'\)"):
        rf.train("tests.toys:Old-v0")


class Buggy(Cue):
    def __init__(self, size=None):
        self.size = int(size)


class BuggyEncoder(torch.nn.Flatten):
    def __init__(self, space, size=None):
        super().__init__(int(size))


@pytest.mark.parametrize(
    "words",
    [
        ["train", f"{__name__}:Buggy"],
        ["train", f"{__name__}:Buggy", "workers=1"],
        ["check", f"{__name__}:Buggy"],
        ["train", "CartPole-v1", f"network.encoder={__name__}:BuggyEncoder"],
    ],
)
@pytest.mark.slow
def test_a_bug_in_a_constructor_shows_its_traceback(words):
    done = command(*words)
    assert done.returncode and "int(size)" in done.stderr and "do not fit" not in done.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([f"{__name__}:Buggy", "env_args.sise=3"], "takes no argument 'sise'. Did you mean 'size'?"),
        (["tests.toys:Port"], "requires the argument 'folder'"),
        (["classic/tictactoe-v3", "env_args.sise=3"], "takes no argument 'sise'"),
    ],
)
def test_wrong_arguments_are_named_without_a_traceback(words, message):
    done = command("train", *words)
    assert (done.returncode, message in done.stderr, "Traceback" in done.stderr) == (2, True, False)


@pytest.mark.parametrize("workers", [0, 2])
def test_an_env_that_exists_only_once_names_num_envs(workers):
    with pytest.raises(rf.EnvError, match=r"(?s)FileExistsError.*set num_envs=1"):
        rf.train(Device, workers=workers)


@pytest.mark.parametrize(("num_envs", "winner"), [(2, 1), (4, 0), (4, 2)])
def test_num_envs_is_named_once_whichever_worker_gets_the_only_env(num_envs, winner):
    with pytest.raises(rf.EnvError, match="FileExistsError") as raised:
        rf.train(RacedDevice, env_args={"winner": winner}, workers=2, num_envs=num_envs)
    assert str(raised.value).count("set num_envs=1") == 1


def test_an_env_that_exists_only_once_is_refused_evaluation_before_the_first_step():
    with pytest.raises(rf.EnvError, match=r"evaluation needs envs of its own.*evaluate the finished run"):
        rf.Trainer(quick(Device, num_envs=1, evaluation={}))
    assert not list(Path().iterdir())
    assert rf.train(quick(Device, num_envs=1, steps=32)).evaluate(3).lengths == [10] * 3


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.slow
def test_each_copy_has_an_index_of_its_own_in_training_and_evaluation(workers, tmp_path):
    settings = {"env_args": {"folder": tmp_path}, "evaluation": {"episodes": 3, "every": 48}}
    run = rf.train(quick(Port, num_envs=3, workers=workers, steps=48, **settings))
    assert (run.metrics[-1]["info/index"], run.metrics[-1]["evaluation_info/index"]) == (1, 4)
    assert sorted(it.name for it in tmp_path.glob("*-?")) == [f"used-{index}" for index in range(6)]
    assert run.make_env(env_index=7).index == 7


class Market(Cue):
    """Pays the day's price, and spoils its prices in place as it does."""

    def __init__(self, prices):
        self.given, self.prices = prices, np.array(prices["close"] if isinstance(prices, dict) else prices)
        if isinstance(prices, np.ndarray):
            prices *= 0

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.prices[self.time - 1], *rest


@pytest.mark.slow
def test_arrays_in_env_args_are_stored_and_may_differ_in_evaluation():
    early, late = np.ones(10), np.arange(10, dtype=np.float32)
    experiment = quick(Market, env_args={"prices": early}, evaluation={"env_args": {"prices": late}, "episodes": 1})
    run = rf.resume(stop_halfway(experiment))
    assert (run.metrics[-1]["episode_return"], run.metrics[-1]["evaluation_return"]) == (10, 45)
    assert same_weights(run.policy(), rf.train(experiment).policy())
    stored = run.experiment.evaluation.env_args["prices"]
    assert (stored.dtype, stored.tolist()) == (np.float32, late.tolist())
    assert run.evaluate(1, env_args={"prices": 2 * late}).returns == [90]
    next((run.path / "arguments").iterdir()).write_bytes(b"torn")
    with pytest.raises(rf.CheckpointError, match=r"arguments.*env_args"):
        run.evaluate(1)


@pytest.mark.filterwarnings("ignore:__array__")
def test_tensors_and_pandas_tables_come_back_as_they_were():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"close": np.ones(10), "name": "x"}, pandas.date_range("2024-01-01", periods=10))
    prices = {"close": torch.ones(10), "frame": frame, "series": frame["close"]}
    stored = rf.train(quick(Market, env_args={"prices": prices}, steps=32)).make_env().given
    assert torch.equal(stored["close"], prices["close"])
    assert stored["frame"].equals(frame)
    assert (stored["series"].name, stored["series"].equals(frame["close"])) == ("close", True)


SCRIPT = """
import gymnasium as gym
import reinforge as rf
from tests.toys import Cue

class Own(Cue):
    pass

class Doubled(gym.RewardWrapper):
    def reward(self, reward):
        return 2

if __name__ == "__main__":
    rf.train(Own, {"rollout_length": 16}, wrappers=[Doubled], num_envs=1, workers=1, steps=16, run_dir="run")
"""


@pytest.mark.slow
def test_what_the_training_script_defines_is_found_by_the_command():
    (script := Path("project/train.py")).parent.mkdir()
    script.write_text(f"import sys; sys.path += {sys.path!r}\n{SCRIPT}")
    subprocess.run([sys.executable, script], check=True, capture_output=True)
    assert "Mean return 20.00" in in_new_process("evaluate", "run").stdout
    script.write_text(f"import argparse; argparse.ArgumentParser().parse_args()\n{script.read_text()}")
    assert "exits when it is imported" in command("evaluate", "run").stderr
    script.write_text(script.read_text().replace('__name__ == "__main__"', "True"))
    assert "Put its training under `if __name__" in command("evaluate", "run").stderr
    script.unlink()
    assert "name it as module:Own, with --env" in command("evaluate", "run").stderr
