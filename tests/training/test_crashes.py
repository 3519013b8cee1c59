import errno
import json
import shutil
import subprocess
import sys
from functools import partialmethod
from pathlib import Path

import pytest

import reinforge as rf
from reinforge.storage import checkpoint
from tests.support import in_new_process, quick, replayed, same_weights, stop_halfway
from tests.toys import Counter

SMALL = {"hidden": [8]}
EXPERIMENTS = {
    "memory": quick(
        network=SMALL | {"memory": "gru", "memory_size": 8, "window": 2}, evaluation={"episodes": 1, "every": 160}
    ),
    "sac": replayed("Pendulum-v1", "sac"),
    "self-play": quick("classic/tictactoe-v3", network=SMALL, self_play={"pool_size": 1, "snapshot_every": 64}),
}


def untimed(run):
    return [{name: value for name, value in row.items() if "second" not in name} for row in run.metrics]


@pytest.mark.parametrize(("name", "kills"), [("memory", 7), ("sac", 7), ("self-play", 6)])
@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="it forks")
def test_each_sigkill_resumes_to_the_same_weights_and_metrics(name, kills):
    settings = EXPERIMENTS[name].model_dump(mode="json", exclude_unset=True) | {"checkpoint_every": 1}
    script = Path(__file__).with_name("crashes.py")
    whole, *killed = map(
        rf.Run, subprocess.check_output([sys.executable, script, json.dumps(settings), str(kills)], text=True).split()
    )
    assert len(killed) == kills
    for run in killed:
        assert same_weights(run.policy(), whole.policy())
        assert untimed(run) == untimed(whole)
        assert sorted(it.name for it in run.path.glob("checkpoints/*")) == sorted(
            it.name for it in whole.path.glob("checkpoints/*")
        )


def test_a_full_disk_keeps_the_last_checkpoint(monkeypatch):
    experiment = replayed(checkpoint_every=32, keep_checkpoints=1)
    folder = stop_halfway(experiment)

    def half_written(arrays, path):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as full:
        full.setattr(checkpoint, "save_file", half_written)
        with pytest.raises(rf.CheckpointError, match=r"No space left.*last good checkpoint is .*96"):
            rf.resume(folder)
    assert [it.name for it in folder.glob("checkpoints/*")] == ["96"]
    assert same_weights(rf.resume(folder).policy(), rf.train(experiment).policy())


def test_a_row_that_does_not_fit_the_disk_is_not_left_torn():
    resource = pytest.importorskip("resource")
    with rf.Trainer(quick()) as trainer:
        trainer.iterate()
        file, limits = trainer.run_dir / "metrics.jsonl", resource.getrlimit(resource.RLIMIT_FSIZE)
        before = file.read_bytes()
        # TensorBoard gets no NaN, so its file still fits.
        trainer.log("long" * 2000, float("nan"))
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) + 5000, limits[1]))
        try:
            with pytest.raises(rf.CheckpointError, match=r"cannot write .*metrics.jsonl"):
                trainer.iterate()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert file.read_bytes() == before


@pytest.mark.slow
def test_two_trainers_cannot_write_one_folder():
    with rf.Trainer(quick(run_dir="run")) as trainer:
        trainer.train(until=32)
        done = in_new_process("resume", "run")
        assert (done.returncode, "being written by another trainer" in done.stderr) == (1, True)
        assert rf.Run("run").evaluate(1).returns
    assert rf.resume("run").metrics[-1]["steps"] == 320


def test_saving_again_stores_what_has_changed():
    with rf.Trainer(quick(run_dir="run")) as trainer:
        trainer.train(until=32)
        trainer.policies["default"].head.output.bias.data.fill_(7)
        trainer.save()
    assert rf.load("run").head.output.bias.tolist() == [7, 7]


def test_a_crash_while_a_checkpoint_is_replaced_loses_nothing():
    folder = stop_halfway(quick())
    (folder / "checkpoints/160").rename(folder / "checkpoints/.160.replaced")
    with rf.Trainer.resume(folder) as trainer:
        assert trainer.steps == 160


@pytest.mark.slow
def test_a_resume_that_goes_worse_keeps_the_best_checkpoint(monkeypatch):
    with rf.Trainer(quick(Counter, evaluation={"every": 32}, steps=96, run_dir="run", checkpoint_every=32)) as trainer:
        trainer.train()
    shutil.rmtree("run/checkpoints/96")
    shutil.rmtree("run/checkpoints/64")
    # The settings stay the same, since under others the best checkpoint would be evaluated again.
    monkeypatch.setattr(Counter, "__init__", partialmethod(Counter.__init__, length=1))
    assert rf.resume("run").metrics[-1]["evaluation_return"] == 1
    assert [it.name for it in Path("run/checkpoints").glob("best-*")] == ["best-96"]
    assert checkpoint.Checkpoint(Path("run/checkpoints/best-96")).read("evaluation")["score"] == 3
