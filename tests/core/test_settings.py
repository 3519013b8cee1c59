import pytest
import torch

import reinforge as rf
from reinforge.cli.arguments import experiment_from
from tests.support import quick
from tests.toys import Counter


def from_file(tmp_path, text, *overrides, encoding="utf-8", **flags):
    (tmp_path / "e.yaml").write_bytes(text.encode(encoding))
    return experiment_from(str(tmp_path / "e.yaml"), overrides, flags)


@pytest.mark.parametrize("steps", ["1e6", "1_000_000", "1000000", "1.0e+6"])
def test_numbers_read_as_people_write_them(tmp_path, steps):
    experiment = from_file(tmp_path, f"env: X\nsteps: {steps}\nalgorithm:\n  learning_rate: 3e-4\n")
    assert experiment.algorithm.learning_rate == 0.0003
    assert experiment.steps == 1_000_000
    assert type(experiment.steps) is int


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_like_a_clean_one(tmp_path, encoding):
    assert from_file(tmp_path, "env: X\r\nseed: 3\r\n", encoding=encoding) == rf.Experiment(env="X", seed=3)


def test_python_yaml_and_the_command_line_agree(tmp_path):
    in_python = rf.Experiment(env="X", algorithm=rf.A2C(learning_rate=rf.Schedule(start=1e-3)), network={"hidden": [8]})
    in_yaml = from_file(
        tmp_path, "env: X\nalgorithm: {name: a2c, learning_rate: {start: 1e-3}}\nnetwork: {hidden: [8]}"
    )
    in_words = experiment_from("X", ["algorithm.learning_rate.start=1e-3", "network.hidden=[8]"], {"algorithm": "a2c"})
    assert in_python.model_dump() == in_yaml.model_dump() == in_words.model_dump()
    assert rf.Experiment(**in_python.model_dump(mode="json")).model_dump() == in_python.model_dump()


def test_flags_override_the_file_and_words_override_both(tmp_path):
    text = "env: X\nseed: 1\nsteps: 5\nalgorithm: {gamma: 0.5}"
    experiment = from_file(tmp_path, text, "seed=3", seed=2, steps=7, algorithm="a2c")
    assert (experiment.seed, experiment.steps, experiment.algorithm) == (3, 7, rf.A2C(gamma=0.5))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stepz": 5}, "stepz: .*'steps'"),
        ({"algorithm": {"learning_rat": 1}}, r"algorithm\.learning_rat: .*'learning_rate'"),
        ({"algorithm": {"learning_rate": {"strat": 1}}}, r"algorithm\.learning_rate\.strat: .*'start'"),
        ({"network": {"hiden": [3]}}, r"network\.hiden: .*'hidden'"),
        ({"evaluation": {"episode": 3}}, r"evaluation\.episode: .*'episodes'"),
        ({"algorithm": "pop"}, "no algorithm named 'pop'.*'ppo'"),
        ({"algorithm": {"name": "a2c", "clip_range": 0.1}}, r"algorithm\.clip_range: not a setting of A2C"),
        ({"network": {"window": 8}}, r"network\.window: applies only with network\.memory"),
        ({"network": {"hidden": 64}}, r"network\.hidden: should be a list"),
        ({"steps": 1.5}, "steps: .*integer"),
        ({"steps": True}, "steps: should be a number"),
        ({"algorithm": {"gamma": 1.5}}, r"algorithm\.gamma: .*1\.5"),
        ({"algorithm": {"learning_rate": float("nan")}}, r"algorithm\.learning_rate: .*nan"),
        ({"algorithm": {"learning_rate": "3e-4x"}}, r"algorithm\.learning_rate: should be a number"),
        ({"env": Counter()}, "env: should make envs, not be one"),
        ({"env_args": {"thing": object()}}, r"env_args\.thing: .*cannot be written"),
    ],
)
def test_a_wrong_setting_is_named_with_its_path(settings, message):
    with pytest.raises(rf.SettingsError, match=message):
        rf.Experiment(**{"env": "X"} | settings)


def test_an_algorithm_checks_its_own_settings():
    with pytest.raises(rf.ReinforgeError, match=r"epoch: .*'epochs'"):
        rf.PPO(epoch=3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("env: X\nseed: 1\n  steps: 3\n", "line 3"),
        ("env: X\nnetwork:\n\thidden: [3]\n", "line 3"),
        ("env: X\nseed: 1\nseed: 2\n", 'line 3: found duplicate key "seed"'),
        ("env: X\nnetwork: {hidden: [3\nseed: 2\n", "line 3.*from line 2"),
        ("env: !!python/object/apply:os.getcwd []\n", "line 1"),
        ("", "should hold lines of"),
        ("- a\n", "should hold lines of"),
    ],
)
def test_a_malformed_file_is_reported_with_its_line(tmp_path, text, message):
    with pytest.raises(rf.SettingsError, match=f"e.yaml.*{message}"):
        from_file(tmp_path, text)


@pytest.mark.parametrize(
    ("schedule", "values"),
    [
        ({"start": 1e-3}, [1e-3, 7.5e-4, 5e-4, 0]),
        ({"start": 1, "end": 0.2, "until": 0.5}, [1, 0.6, 0.2, 0.2]),
        ({"start": 1, "shape": "cosine"}, [1, 0.853553, 0.5, 0]),
        ({"start": 16, "end": 1, "shape": "exponential"}, [16, 8, 4, 1]),
    ],
)
def test_schedules(schedule, values):
    assert [rf.Schedule(**schedule).at(share) for share in (0, 0.25, 0.5, 1)] == pytest.approx(values, abs=1e-6)


def test_env_args_read_back_as_they_were_given():
    given = {"faults": {5: "none"}, "length": float("inf"), "reuse": (), "nested": {(0, 1): (2, [3])}}
    connectors = [{"name": "clip", "low": 0, "high": float("inf")}]
    run = rf.train(quick(Counter, env_args=given, connectors=connectors, steps=32))
    assert run.experiment.env_args == given
    assert run.policy().spec.connectors[0].settings["high"] == float("inf")


def test_parts_with_the_same_path_stay_apart():
    encoders = [lambda space, width=width: torch.nn.Linear(4, width) for width in (3, 5)]
    runs = [rf.train(it) for it in [quick(network={"encoder": encoder}, steps=32) for encoder in encoders]]
    assert [run.policy().body.size for run in runs] == [3, 5]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env": "./my_env.py:Env"}, "as in my_env:Env"),
        ({"network": {"encoder": lambda width: torch.nn.Linear(width, 3)}}, "first argument was given Box"),
        ({"network": {"cnn": "nature"}}, "no input is an image"),
        ({"network": {"hidden": [], "activation": "relu"}}, "only to hidden layers"),
        ({"connectors": [{"name": "scale_reward", "factor": 2, "limit": 1}]}, "does not apply with a factor"),
        ({"max_restarts": 3}, "only with `workers` or `cluster`"),
    ],
)
def test_what_cannot_work_is_refused(settings, message):
    with pytest.raises(rf.SettingsError, match=message):
        rf.train(quick(**settings))
