"""What differs between operating systems and processors. `make platforms` runs these on Windows and ARM too."""

import os
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import httpx
import numpy as np
import onnxruntime
import pytest

import reinforge as rf
from reinforge.core import files
from tests.support import COMMAND, ENVIRONMENT, command, quick, same_weights

pytestmark = pytest.mark.slow

# Ctrl-C goes to every process of a console, so this one must have its own. It comes while the workers step.
INTERRUPTED = """
import os, signal, sys, threading, time
import reinforge as rf
from tests.support import quick

def press_ctrl_c():
    time.sleep(0.1)
    os.kill(0, signal.CTRL_C_EVENT if os.name == "nt" else signal.SIGINT)

class PressesCtrlC(rf.Callback):
    def on_iteration(self, trainer, metrics):
        if metrics["steps"] == 32:
            threading.Thread(target=press_ctrl_c).start()

signal.signal(signal.SIGINT, signal.default_int_handler)
settings = {"workers": 2, "engine": "captured", "steps": 128, "callbacks": [PressesCtrlC()]}
try:
    rf.train(quick("tests.toys:SlowPole", run_dir=sys.argv[1], **settings))
except KeyboardInterrupt:
    print("interrupted")
"""
OWN_CONSOLE = {"creationflags": subprocess.CREATE_NEW_CONSOLE} if os.name == "nt" else {"start_new_session": True}


def python(*words, environment=None, **options):
    environment = os.environ | ENVIRONMENT | (environment or {})
    done = subprocess.run([sys.executable, *words], capture_output=True, env=environment, timeout=3000, **options)
    assert done.returncode == 0, done.stderr.decode(errors="replace")
    return done.stdout.decode().strip()


def test_the_core_needs_nothing_that_only_linux_has():
    assert python("-m", "tests.elsewhere") == "512 captured 2"


def test_a_run_with_workers_is_stopped_resumed_forked_evaluated_exported_and_served():
    folder = Path("Läufe 日本", "first run")
    assert python("-c", INTERRUPTED, str(folder), **OWN_CONSOLE) == "interrupted"
    assert rf.Run(folder).metrics[-1]["steps"] == 64

    run = rf.resume(folder, callbacks=[])
    whole = rf.train(quick("tests.toys:SlowPole", workers=0, engine="captured", steps=128))
    assert run.metrics[-1]["restarts"] == 0
    assert same_weights(run.policy().state_dict(), whole.policy().state_dict())
    assert run.evaluate(2, max_steps=20).returns == whole.evaluate(2, max_steps=20).returns
    assert rf.fork(folder, steps=160, callbacks=[]).metrics[-1]["steps"] == 160

    observations = np.random.default_rng(0).normal(size=(8, 4)).astype(np.float32)
    actions = [int(run.policy().actor().act(observation)) for observation in observations]
    rf.export(run, folder / "policy.onnx")
    session = onnxruntime.InferenceSession((folder / "policy.onnx").read_bytes())
    assert session.run(None, {"observation": observations})[0].tolist() == actions

    words = [*COMMAND, "serve", str(folder), "--port", "0"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True, env=os.environ | ENVIRONMENT) as server:
        try:
            with httpx.Client(base_url=server.stdout.readline().strip(), trust_env=False, timeout=600) as client:
                answers = [client.post("/act", json={"observation": row.tolist()}).json() for row in observations]
        finally:
            server.terminate()
    assert [answer["action"] for answer in answers] == actions


def test_a_console_that_lacks_a_letter_fails_no_command():
    words = "train", "CartPole-v1", "--steps", "32", "--run-dir", "日本", "engine=eager", "workers=0"
    assert python("-m", "reinforge", *words, environment={"PYTHONIOENCODING": "cp1252"}) == r"\u65e5\u672c"
    assert command("evaluate", "日本", "--episodes", "1").returncode == 0


def test_a_checkpoint_that_another_program_has_open_stops_no_run():
    with rf.Trainer(quick(keep_checkpoints=1, engine="eager")) as trainer:
        trainer.train(until=32)
        checkpoints = trainer.run_dir / "checkpoints"
        with (checkpoints / "32/policies.safetensors").open("rb"):
            trainer.train(until=64)
        trainer.train(until=96)
    assert [path.name for path in checkpoints.iterdir()] == ["96"]


def test_a_refused_rename_is_tried_again_on_windows(monkeypatch):
    replace = Path.replace
    refusals = [PermissionError(), PermissionError()]

    def refusing(path, target):
        if refusals:
            raise refusals.pop()
        return replace(path, target)

    Path("old").write_text("text")
    monkeypatch.setattr(Path, "replace", refusing)
    monkeypatch.setattr(files, "os", SimpleNamespace(name="nt"))
    assert files.move(Path("old"), Path("new")).read_text() == "text"


def test_a_file_is_replaced_once_its_reader_has_finished():
    file = Path("config.yaml")
    file.write_text("old")
    closing = threading.Timer(0.2, file.open().close)
    closing.start()
    files.replace_text(file, "new")
    closing.join()
    assert file.read_text() == "new"


@pytest.mark.skipif(sys.platform == "win32", reason="there, tests that start Ray are skipped")
def test_a_local_cluster_is_refused_on_windows(monkeypatch):
    pytest.importorskip("ray")
    monkeypatch.setattr("platform.system", lambda: "Windows")
    with pytest.raises(rf.SettingsError, match="Use `workers`"):
        rf.Trainer(quick(cluster={"address": "local", "runners": 1}))


def test_a_sweep_runs_its_jobs():
    words = "sweep", "CartPole-v1", "engine=eager", "workers=0", "--steps", "32", "--seeds", "1", "--out", "sweep"
    assert command(*words).returncode == 0
    (metrics,) = Path("sweep").rglob("metrics.jsonl")
    assert rf.Run(metrics.parent).metrics[-1]["steps"] >= 32
