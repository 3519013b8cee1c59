"""Whatever is damaged in a run folder, a resume names the file and destroys nothing."""

import errno
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import reinforge as rf
from reinforge.storage.arguments import read_data, write_data
from reinforge.storage.folder import RunFolder
from tests.support import command, quick
from tests.toys import Counter

RUN = Path("run")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    evaluation, folder = {"every": 96, "episodes": 1}, tmp_path_factory.mktemp("damage")
    return rf.train(quick(steps=96, checkpoint_every=32, evaluation=evaluation, engine="eager", run_dir=folder)).path


@pytest.fixture(autouse=True)
def _copy_of_the_run(trained, _in_scratch_folder):
    shutil.copytree(trained, RUN)


def contents():
    return {it: it.read_bytes() for it in RUN.rglob("*") if it.is_file() and it.name != ".lock"}


def checkpoints():
    return sorted(it.name.rstrip("0123456789") if "damaged" in it.name else it.name for it in RUN.glob("checkpoints/*"))


def edit_manifest(name, **changes):
    file = RUN / "checkpoints" / name / "checkpoint.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def resumed_steps():
    with rf.Trainer.resume(RUN) as trainer:
        return trainer.steps


def assert_refused(message):
    before = contents()
    with pytest.raises(rf.ReinforgeError, match=message):
        rf.resume(RUN, steps=128)
    assert contents() == before


@pytest.mark.parametrize(
    "changes",
    [
        *({"steps": it} for it in (10, 4096, "many", "96", None, True, -1, 96.5)),
        *({"format_version": it} for it in ("1", None, True, 0)),
        *({"crc32": it} for it in ({}, [], None, {"policies.json": "7"}, {"policies.json": 7})),
    ],
    ids=str,
)
def test_a_damaged_manifest_is_named_and_the_checkpoint_before_is_used(changes, caplog):
    rows = (RUN / "metrics.jsonl").read_text()
    edit_manifest("96", **changes)
    with pytest.raises(rf.CheckpointError, match=r"96/.*checkpoint\.json"):
        rf.load(RUN)
    assert resumed_steps() == 64
    assert "checkpoint.json" in caplog.records[0].message
    assert checkpoints() == ["32", "64", "96-damaged-", "best-96"]
    assert [row["steps"] for row in rf.Run(RUN).metrics] == [32, 64]
    assert (RUN / "metrics.jsonl").read_text() + (RUN / "metrics-dropped.jsonl").read_text() == rows


@pytest.mark.parametrize("name", ["10", "500"])
def test_a_renamed_checkpoint_is_set_aside_and_never_pruned(name, caplog):
    (RUN / "checkpoints/96").rename(RUN / "checkpoints" / name)
    assert [row["steps"] for row in rf.resume(RUN, steps=128).metrics] == [32, 64, 96, 128]
    assert f"{name}/checkpoint.json is damaged, or its folder was renamed: it says 96 steps" in caplog.text
    assert f"{name}-damaged-" in checkpoints()


def test_a_checkpoint_that_was_copied_out_of_its_run_may_have_any_name():
    assert rf.load(shutil.copytree(RUN / "checkpoints/96", "models/1")).spec.network.hidden == (64, 64)


def test_a_resume_prunes_what_a_kill_in_the_last_save_has_left(monkeypatch):
    evaluation = {"every": 32, "episodes": 1}
    settings = {"steps": 64, "checkpoint_every": 32, "keep_checkpoints": 1, "evaluation": evaluation}
    with monkeypatch.context() as killed:
        killed.setattr(RunFolder, "_prune", lambda *arguments: None)
        run = rf.train(quick(Counter, engine="eager", **settings))
    assert {path.name for path in run.path.glob("checkpoints/*")} == {"32", "64", "best-32", "best-64"}
    rf.resume(run.path)
    assert {path.name for path in run.path.glob("checkpoints/*")} == {"64", "best-64"}


def test_a_damaged_checkpoint_does_not_count_among_those_that_are_kept():
    (RUN / "checkpoints/64/training.safetensors").write_bytes(b"")
    rf.resume(RUN, steps=128)
    assert [it for it in checkpoints() if "best" not in it] == ["128", "32", "64-damaged-", "96"]


@pytest.mark.parametrize("name", ["checkpoint.json", "evaluation.json", "policies.safetensors"])
def test_a_damaged_best_checkpoint_is_named_and_set_aside(name, caplog):
    (RUN / "checkpoints/best-96" / name).write_text("{")
    assert resumed_steps() == 96
    assert f"best-96/{name} is damaged" in caplog.text
    assert checkpoints() == ["32", "64", "96", "best-96-damaged-"]


def test_without_a_whole_checkpoint_nothing_changes():
    for name in ("32", "64", "96"):
        edit_manifest(name, steps=10)
    assert_refused(r"96/checkpoint\.json is damaged.*No older checkpoint")


def test_without_any_checkpoint_the_rows_are_set_aside():
    shutil.rmtree(RUN / "checkpoints")
    rows = (RUN / "metrics.jsonl").read_text()
    assert resumed_steps() == 0
    assert (RUN / "metrics-dropped.jsonl").read_text() == rows


@pytest.mark.parametrize("line", ["\0\0", "[1]", "{}", '{"steps": "64"}', "[" * 5000], ids=lambda it: repr(it[:20]))
def test_a_damaged_row_is_named_and_nothing_changes(line):
    edit_manifest("96", steps=10)
    first, _, last = (RUN / "metrics.jsonl").read_text().splitlines()
    (RUN / "metrics.jsonl").write_text(f"{first}\n{line}\n{last}\n")
    assert_refused(r"metrics\.jsonl, line 2")


def test_a_last_row_without_its_newline_is_kept():
    rows = (RUN / "metrics.jsonl").read_text()
    (RUN / "metrics.jsonl").write_text(rows.rstrip())
    assert resumed_steps() == 96
    assert (RUN / "metrics.jsonl").read_text() == rows


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.partition("keep_checkpoints")[0],
        lambda text: "",
        lambda text: text.replace("seed: 0", "seed: [0"),
        lambda text: text.replace("seed: 0", "seed: many"),
        lambda text: text.replace("name: ppo", "name: ppp"),
        lambda text: text.replace("num_envs: 2", "num_envs: 3"),
        lambda text: text.replace("- 64", "- 32"),
        lambda text: text.replace("curiosity:", "curiosity: rnd"),
    ],
    ids=["cut short", "empty", "not YAML", "wrong type", "unknown name", "other envs", "other network", "other parts"],
)
def test_a_damaged_config_is_named_and_nothing_changes(change):
    (RUN / "config.yaml").write_text(change((RUN / "config.yaml").read_text()))
    assert_refused(r"config\.yaml")


def test_lost_rows_are_noticed(caplog):
    (RUN / "metrics.jsonl").write_text((RUN / "metrics.jsonl").read_text().splitlines(keepends=True)[0])
    assert resumed_steps() == 96
    assert "metrics.jsonl has lost rows: it has none from step 32 to 96" in caplog.text


@pytest.mark.parametrize("content", [b"", b"\xff\xfe", b"\0\0"])
def test_a_damaged_path_of_the_script_is_named(content, caplog):
    (RUN / "script.txt").write_bytes(content)
    assert resumed_steps() == 96
    assert "script.txt is damaged" in caplog.text


def test_a_changed_number_in_a_stored_array_is_noticed():
    settings = write_data({"prices": np.zeros(4)}, RUN / "arguments")
    (file,) = (RUN / "arguments").iterdir()
    file.write_bytes(file.read_bytes()[:-1] + b"\1")
    with pytest.raises(rf.CheckpointError, match=rf"{file.name}.*damaged"):
        read_data(settings, RUN / "arguments")


@pytest.mark.parametrize("room", [0, 500, 3000, 30_000])
def test_a_full_disk_is_one_line_and_costs_no_row(room):
    resource = pytest.importorskip("resource")
    rows, limits = rf.Run(RUN).metrics, resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        done = command("resume", RUN, "--steps", 128)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (done.returncode, "Traceback" in done.stderr) == (1, False)
    assert done.stderr.splitlines()[-1].startswith("error: cannot write run/")
    assert rf.Run(RUN).metrics[:3] == rows
    assert resumed_steps() == 96


@pytest.mark.parametrize("words", [["record", RUN, "--out", "data-v0"], ["play", RUN, "--video", "film.gif"]])
def test_a_full_disk_is_noticed_for_writers_that_do_not_report_it(words, monkeypatch):
    def full(**_):
        raise OSError(errno.ENOSPC, "No space left on device")

    for name in ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER", "MUJOCO_GL"):
        monkeypatch.setenv(name, "")
    monkeypatch.setattr("reinforge.core.machine.tempfile", SimpleNamespace(TemporaryFile=full))
    done = command(*words, "--episodes", 1, "--max-steps", 2)
    assert (done.returncode, "Traceback" in done.stderr) == (1, False)
    assert f"error: cannot write {words[-1]}" in done.stderr
    assert not Path("film.gif").exists()
