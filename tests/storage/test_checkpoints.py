import json

import numpy as np
import pytest
import torch

import reinforge as rf
from reinforge.storage import checkpoint
from reinforge.storage.checkpoint import Checkpoint
from tests.support import quick, same_weights

FILES = ["checkpoint.json", "policies.json", "policies.safetensors", "training.json", "training.safetensors"]


def test_a_tree_comes_back_as_it_was(tmp_path):
    array = np.arange(6, dtype=np.uint8).reshape(2, 3).T
    tree = {"a/b": array, "a": {"b": torch.tensor(1.5), "none": np.zeros((0, 2), bool)}, "big": [2**100, None, "x"]}
    Checkpoint.write(tmp_path / "1", 1, {"section": tree})
    found = Checkpoint(tmp_path / "1").read("section")
    np.testing.assert_array_equal(found["a/b"], array, strict=True)
    assert torch.equal(found["a"]["b"], torch.tensor(1.5))
    assert found["a"]["none"].shape == (0, 2)
    assert found["big"] == tree["big"]


@pytest.mark.parametrize("name", FILES)
@pytest.mark.slow
def test_resume_warns_of_a_file_cut_in_half_and_uses_the_checkpoint_before(name, caplog):
    run = rf.train(quick(checkpoint_every=160))
    before, file = run.policy(), run.path / "checkpoints/320" / name
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    if not name.startswith("training"):
        with pytest.raises(rf.CheckpointError, match=f"320/{name} is damaged"):
            rf.load(run.path)
    resumed = rf.resume(run.path)
    assert f"320/{name} is damaged" in caplog.text
    assert same_weights(before, resumed.policy())
    assert [row["steps"] for row in resumed.metrics] == list(range(32, 321, 32))


def test_one_changed_bit_is_noticed():
    run = rf.train(quick(steps=32))
    file = run.path / "checkpoints/32/policies.safetensors"
    content = bytearray(file.read_bytes())
    content[-5] ^= 1
    file.write_bytes(content)
    with pytest.raises(rf.CheckpointError, match=r"policies\.safetensors is damaged.*No older checkpoint"):
        rf.resume(run.path, steps=64)


def test_a_newer_format_is_refused():
    run = rf.train(quick(steps=32))
    manifest = run.path / "checkpoints/32/checkpoint.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    with pytest.raises(rf.CheckpointError, match="format version 99"):
        rf.resume(run.path, steps=64)


def test_a_failed_write_leaves_the_last_checkpoint_whole(monkeypatch):
    run = rf.train(quick(steps=32, keep_checkpoints=1))

    def disk_full(arrays, path):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(checkpoint, "save_file", disk_full)
    with pytest.raises(rf.CheckpointError, match="No space left"):
        rf.resume(run.path, steps=64)
    assert [path.name for path in (run.path / "checkpoints").iterdir()] == ["32"]
    assert same_weights(rf.load(run.path), rf.load(run.path / "checkpoints/32"))


def test_a_torn_last_line_of_metrics_is_dropped():
    run = rf.train(quick(steps=32))
    with (run.path / "metrics.jsonl").open("a") as file:
        file.write('{"steps": 64, "epis')
    assert len(run.metrics) == 1
    assert [row["steps"] for row in rf.resume(run.path, steps=64).metrics] == [32, 64]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "defualt"}, "no policy 'defualt'.*'default'"),
        ({"checkpoint": "best"}, "no best checkpoint"),
        ({"checkpoint": 7}, "no checkpoint '7'. It has latest, 32"),
    ],
)
def test_load_says_what_there_is(arguments, message):
    with pytest.raises(rf.CheckpointError, match=message):
        rf.load(rf.train(quick(steps=32)).path, **arguments)


def test_a_folder_without_a_run_is_an_error(tmp_path):
    with pytest.raises(rf.CheckpointError, match="not a run folder"):
        rf.Run(tmp_path)
