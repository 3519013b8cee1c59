import json
import subprocess
import sys
from pathlib import Path

import pytest

import reinforge as rf
from tests.own_parts import Scaled
from tests.support import command, in_new_process, quick


def cli(*words):
    done = command(*words)
    return done.returncode, done.stdout, done.stderr


def test_train_resume_and_evaluate():
    Path("e.yaml").write_text("env: tests.toys:Counter\nenv_args: {length: 4}\nalgorithm: {rollout_length: 8}\n")
    words = ["e.yaml", "--algorithm", "a2c", "--steps", "1e2", "--seed", "2", "--run-dir", "007", "algorithm.gamma=0.5"]
    assert cli("train", *words)[:2] == (0, "007\n")
    experiment = rf.Run("007").experiment
    assert (experiment.algorithm.label, experiment.algorithm.gamma, experiment.seed) == ("A2C", 0.5, 2)
    assert cli("resume", "007", "--steps", "2e2")[0] == 0
    assert rf.Run("007").metrics[-1]["steps"] == 256
    result = json.loads(cli("evaluate", "007", "--episodes", "3", "--json")[1])
    assert (result["mean_return"], result["returns"], result["lengths"]) == (4, [4, 4, 4], [4, 4, 4])
    assert "Mean return 4.00" in cli("evaluate", "007", "--explore")[1]


@pytest.mark.slow
def test_an_env_in_the_working_folder_is_found_and_messages_go_to_stderr():
    Path("mine.py").write_text("from tests.toys import Counter as Mine\n")
    done = in_new_process("train", "mine:Mine", "--steps", "10", "--run-dir", "run")
    assert (done.returncode, done.stdout) == (0, "run\n")
    assert "steps/s" in done.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["train", "CartPol-v1"], "CartPole-v1"),
        (["train", "CartPole-v1", "algorithm.gama=0.9"], "'gamma'"),
        (["train", "CartPole-v1", "gamma"], "setting=value"),
        (["train", "CartPole-v1", "--steps", "many"], "steps"),
        (["train", "CartPole-v1", "network.hidden=[64"], "the value of network.hidden"),
        (["train", "missing.yaml"], "cannot read missing.yaml"),
        (["train"], "ENV"),
        (["resume", "nowhere"], "nowhere"),
        (["options", "ppi"], "'ppo'"),
    ],
)
def test_a_usage_error_exits_with_2_and_no_traceback(words, message):
    code, _, errors = cli(*words)
    assert code == 2
    assert message in errors
    assert "Traceback" not in errors


def test_a_failed_run_exits_with_1_and_shows_where_the_env_raised():
    code, _, errors = cli("train", "tests.toys:Counter", "env_args.faults={5: raise}")
    assert code == 1
    assert "toys.py" in errors
    assert errors.endswith("error: env 0, step 5: RuntimeError: the simulator fell over.\n")


def test_options_lists_every_setting_with_its_help():
    general, ppo = cli("options")[1], cli("options", "ppo")[1]
    assert all(f"\n{name}" in f"\n{general}" for name in rf.Experiment.model_fields)
    assert "network.memory_size: 64\n    The width of the memory." in general
    assert all(f"algorithm.{name}: " in ppo for name in rf.PPO.model_fields)
    assert "algorithm.learning_rate: {start: 0.0007, end: 0.0}\n    The learning rate of the optimiser." in ppo


def test_help_does_not_wait_for_pytorch():
    code = (
        "import sys, reinforge.cli; reinforge.cli.app(['--help'], standalone_mode=False); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).endswith("False\n")


def test_the_options_of_serve_reach_the_server(monkeypatch):
    from reinforge.tools.deploy import serving

    run, calls = rf.train(quick(network={"encoder": Scaled}, steps=32)), []
    monkeypatch.setattr(serving, "serve", lambda policy, *settings: calls.append(settings))
    assert "trust" in cli("serve", run.path)[2]
    options = "--host localhost --port 9 --token secret --max-body-bytes 7 --max-episodes 5 --idle-seconds 2"
    options += " --allow-origin https://example.com"
    assert cli("serve", run.path, "--trust-code", "--policy", "default", *options.split())[0] == 0
    assert [it[:-2] for it in calls] == [("localhost", 9, "secret", False, 7, 5, 2, None, f"{run.path.name}/32")]
    assert calls[0][-1] == ["https://example.com"]


def test_an_estimate_is_of_the_checkpoint_that_the_other_tools_take(monkeypatch):
    monkeypatch.setattr("reinforge.tools.estimate.estimate", lambda *_, checkpoint, **__: repr(checkpoint))
    assert cli("estimate", ".")[:2] == (0, "None\n")
