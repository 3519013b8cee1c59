"""A data frame is a dataset like its Parquet file, and its run needs it no more."""

import pickle
import shutil
from pathlib import Path

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import reinforge as rf
from reinforge.data.datasets import frames
from reinforge.training.dataset import DatasetConfig, read_dataset
from tests.support import same_weights

SMALL = {"algorithm": {"name": "bc", "rollout_length": 1}, "network": {"hidden": [4]}, "engine": "eager", "steps": 2}
COLUMNS = {
    "episode": [row // 2 for row in range(60)],
    "obs_level": [row / 7 for row in range(60)],
    "obs_day": ["Mon", "Tue", "Wed"] * 20,
    "action": ["heat", "idle"] * 30,
    "reward": [float(row % 5) for row in range(60)],
    "terminated": [False, True] * 30,
}


@pytest.fixture
def forget(monkeypatch):
    """Returns a function after which no frame is known, as in a new process."""
    return lambda: monkeypatch.setattr(frames, "_contents", {})


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table])
def test_a_frame_trains_like_its_file(make):
    pd.DataFrame(COLUMNS).to_parquet("log.parquet")
    from_file = rf.train(dataset="log.parquet", **SMALL)
    assert same_weights(rf.train(dataset=make(COLUMNS), **SMALL).policy(), from_file.policy())


def test_a_run_keeps_its_frame_for_resuming_forking_and_estimating(forget):
    frame = pd.DataFrame(COLUMNS)
    rf.train(dataset={"path": frame, "observation": ["obs_level"]}, run_dir="run", **SMALL)
    forget()
    assert rf.resume("run", steps=3).metrics[-1]["steps"] == 3
    forget()
    rf.fork("run", steps=4, run_dir="fork")
    shutil.rmtree("run")
    forget()
    own = rf.estimate("fork")
    assert rf.estimate("fork", pl.DataFrame(COLUMNS)).logged == own.logged
    assert rf.resume("fork", steps=5).metrics[-1]["steps"] == 5

    (file,) = Path("fork/arguments").iterdir()
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(rf.CheckpointError, match="holds the run's dataset: it is damaged"):
        rf.resume("fork", steps=6)


def test_a_frame_travels_with_a_learners_config(forget):
    settings = rf.Experiment(dataset=pd.DataFrame(COLUMNS), algorithm="bc").dataset
    sent = pickle.dumps(DatasetConfig(settings, "default", False, 0))
    forget()
    assert read_dataset(pickle.loads(sent).settings, None).table.trainable.sum() == 60


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (pl.LazyFrame(COLUMNS), "data frame of pandas, polars or pyarrow, but is of type LazyFrame"),
        ({"path": pd.Series([1])}, "but is of type Series"),
        (pd.DataFrame({"obs": [1, "a"]}), "cannot be stored as Parquet.*obs"),
        (pd.DataFrame(COLUMNS).drop(columns="reward"), r"frame-\w+.parquet has no column 'reward'"),
        (pa.table(COLUMNS | {"episode": [b"\xff" * 16] * 60}), "row 1: 'episode' holds .* Store the column as text"),
        (pa.table(COLUMNS | {"obs_level": [{"tank": 1.5}] * 60}), "row 1: 'obs_level' holds dicts"),
    ],
)
def test_a_wrong_frame_is_refused(dataset, message):
    with pytest.raises(rf.ReinforgeError, match=message):
        rf.train(dataset=dataset, **SMALL)
