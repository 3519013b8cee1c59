"""Runs that are killed while they are forked, or read while they are written, and values that must come back."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

import reinforge as rf
from reinforge.storage.checkpoint import Checkpoint
from reinforge.storage.folder import RunFolder
from tests.support import quick, stop_halfway
from tests.toys import Counter


def test_a_fork_that_is_killed_at_any_moment_can_go_on(monkeypatch):
    parent, moments = rf.train(quick(Counter, steps=32)).path, []

    def after_each_write(write):
        def write_and_copy(*arguments):
            result = write(*arguments)
            if not Path("fork/checkpoints/64").exists():
                moments.append(shutil.copytree("fork", f"killed-{len(moments)}"))
            return result

        return write_and_copy

    with monkeypatch.context() as patches:
        for name in ("replace", "rename"):
            patches.setattr(Path, name, after_each_write(getattr(Path, name)))
        rf.fork(parent, steps=64, run_dir="fork")
    assert len(moments) >= 5
    for folder in moments:
        has_config = Path(folder, "config.yaml").exists()
        run = rf.resume(folder) if has_config else rf.fork(parent, steps=64, run_dir=folder)
        assert [row["steps"] for row in run.metrics] == [32, 64]


def test_a_run_that_has_lost_its_config_is_not_taken_for_an_unfinished_fork():
    fork = rf.fork(rf.train(quick(Counter, steps=32)).path, steps=64, run_dir="fork")
    (fork.path / "config.yaml").unlink()
    with pytest.raises(rf.SettingsError, match="already holds a run"):
        rf.train(quick(Counter, run_dir="fork"))


@pytest.mark.parametrize("moment", [(Checkpoint, "verify"), (RunFolder, "checkpoints")])
@pytest.mark.parametrize("read", [rf.load, lambda path: rf.Run(path).evaluate(1)], ids=["load", "evaluate"])
def test_a_run_is_read_although_its_only_checkpoint_is_replaced_meanwhile(moment, read, monkeypatch):
    with rf.Trainer(quick(Counter, keep_checkpoints=1)) as trainer:
        trainer.train(until=32)
        original = getattr(*moment)

        def then_train_on(*arguments):
            monkeypatch.setattr(*moment, original)
            result = original(*arguments)
            trainer.train(until=64)
            return result

        monkeypatch.setattr(*moment, then_train_on)
        assert read(trainer.run_dir)
        assert trainer.steps == 64


AWKWARD = {
    "texts": ["a\x85b", "\u2028", " a  b " * 60, "x\r\n\ty\n", "\ufeff", "\0", "null", "1e3", "<<", "=", "2024-01-01"],
    "reference": {"$file": "notes.txt"},
    "escaped": [{"$$file": 1, "$file": 2}],
    "keys": {"<<": {"a": 1}, "\x85": 2, "$array": 3, "=": 4, 5: 6},
}


def test_any_text_in_the_arguments_comes_back_unchanged():
    run = rf.train(quick(lambda **_: Counter(), env_args=AWKWARD, steps=32))
    assert rf.Run(run.path).experiment.env_args == AWKWARD


def test_a_table_keeps_the_frequency_of_its_index():
    prices = pd.Series([1.0, 2.0], pd.date_range("2026-01-01", periods=2, freq="h"))
    run = rf.train(quick(lambda **_: Counter(), env_args={"prices": prices, "table": prices.to_frame("a")}, steps=32))
    for stored in rf.Run(run.path).experiment.env_args.values():
        assert (stored.index.freq, stored.attrs) == (prices.index.freq, {})


def test_any_key_in_a_callbacks_state_comes_back_unchanged():
    state, loaded = {"$tensor": "a", "visits": {1: 2, (3, 4): 5}}, []

    class Remembers(rf.Callback):
        def state_dict(self):
            return state

        def load_state_dict(self, state):
            loaded.append(state)

    rf.resume(stop_halfway(quick(Counter, steps=64, callbacks=[Remembers()])), callbacks=[Remembers()])
    assert loaded == [state]
