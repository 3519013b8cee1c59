import io
import itertools
import logging
import random

import numpy as np
import pytest
import torch
from rich.console import Console
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import reinforge as rf
from reinforge.collect import runner
from reinforge.storage.yaml_form import read_settings
from reinforge.training import display
from tests.support import quick, same_weights
from tests.toys import Counter, UsesGlobalRandomness


def test_a_run_folder_holds_settings_metrics_events_and_checkpoints():
    run = rf.train(quick(checkpoint_every=64, keep_checkpoints=2))
    assert run.path.parent.name == "runs"
    config = read_settings(run.path / "config.yaml")
    assert config.keys() == rf.Experiment.model_fields.keys()
    assert config["algorithm"].keys() == {"name", *rf.PPO.model_fields}
    assert config["network"]["hidden"] == [64, 64]
    assert [row["steps"] for row in run.metrics] == list(range(32, 321, 32))
    assert {"episode_return", "steps_per_second", "engine", "policy_loss", "value_loss"} <= run.metrics[-1].keys()
    events = EventAccumulator(str(run.path)).Reload().Scalars("value_loss")
    assert [event.value for event in events] == pytest.approx([row["value_loss"] for row in run.metrics])
    assert sorted(path.name for path in (run.path / "checkpoints").iterdir()) == ["256", "320"]
    assert {path.suffix for path in (run.path / "checkpoints/320").iterdir()} == {".json", ".safetensors"}


def test_an_existing_run_is_never_overwritten():
    first, second = (rf.train(quick(steps=32)) for _ in range(2))
    assert first.path != second.path
    with pytest.raises(rf.SettingsError, match="already holds a run"):
        rf.train(quick(run_dir=first.path))


def test_leaving_the_trainer_saves_what_was_learned():
    with rf.Trainer(quick()) as trainer:
        assert trainer.iterate()["steps"] == trainer.steps == 32
    assert same_weights(trainer.policies["default"], rf.load(trainer.run_dir))
    with pytest.raises(rf.ReinforgeError, match="closed"):
        trainer.iterate()


def test_the_callers_random_generators_are_left_alone():
    def draws(between):
        random.seed(5), np.random.seed(5), torch.manual_seed(5)
        between()
        return random.random(), np.random.rand(), torch.rand(1).item()

    assert draws(lambda: rf.train(quick(UsesGlobalRandomness, steps=32)).evaluate(1)) == draws(lambda: None)


def test_each_env_plays_its_share_of_the_evaluation():
    lengths = itertools.cycle([1, 10])
    result = rf.train(quick(lambda: Counter(next(lengths)), steps=32)).evaluate(4)
    assert sorted(result.lengths) == [1, 1, 10, 10]
    assert result.mean_return == 5.5
    assert result.by_agent == {"agent": 5.5}


def test_evaluation_refuses_an_env_that_does_not_fit_or_never_ends(monkeypatch):
    run = rf.train(quick(Counter, steps=32))
    with pytest.raises(rf.SettingsError, match="cannot act here, as the observation space"):
        run.evaluate(env="CartPole-v1")
    monkeypatch.setattr(runner, "_LONGEST_EPISODE", 50)
    with pytest.raises(rf.EnvError, match=r"evaluation\.max_steps"):
        run.evaluate(env_args={"length": 100})


def test_evaluation_during_training_has_its_own_env_and_changes_nothing():
    settings = {"every": 100, "episodes": 3, "env_args": {"length": 5}, "explore": True}
    plain, watched = (rf.train(quick(UsesGlobalRandomness, evaluation=it)) for it in (None, settings))
    assert same_weights(plain.policy(), watched.policy())
    found = {row["steps"]: row["evaluation_return"] for row in watched.metrics if "evaluation_return" in row}
    assert found == {128: 5, 224: 5, 320: 5}


@pytest.mark.slow
def test_the_best_checkpoint_is_that_of_the_best_evaluation():
    run = rf.train(quick(algorithm={"learning_rate": 0.03}, evaluation={"every": 32, "episodes": 2}))
    scores = [row["evaluation_return"] for row in run.metrics]
    assert len(set(scores)) > 1
    assert run.evaluate(2, checkpoint="best").mean_return == max(scores)


def test_progress_is_plain_lines_without_a_terminal(caplog):
    rf.train(quick(Counter))
    assert "320/320 steps" in caplog.text
    assert "left, return 3.000" in caplog.text
    caplog.clear()
    rf.train(quick(Counter, log_level="warning"))
    assert not caplog.text
    assert logging.getLogger("reinforge").level == logging.WARNING


def test_progress_is_a_live_bar_on_a_terminal(monkeypatch):
    screen = io.StringIO()
    monkeypatch.setattr(display, "Console", lambda stderr: Console(file=screen, force_terminal=True, width=100))
    rf.train(quick(Counter))
    assert "━" in screen.getvalue()
    assert "320/320 steps" in screen.getvalue()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_missing_gpu_is_an_error():
    with pytest.raises(rf.SettingsError, match="no GPU"):
        rf.train(quick(device="cuda"))
