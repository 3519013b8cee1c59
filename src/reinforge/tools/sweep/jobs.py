"""Executes one run of a sweep, in a process of its own or on a Ray cluster."""

import io
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import cloudpickle

from reinforge.core.errors import DatasetError, ReinforgeError
from reinforge.core.files import replace_text
from reinforge.policy import NetworkPolicy
from reinforge.storage.folder import PARENT, VERDICT, RunFolder
from reinforge.storage.metrics import METRICS
from reinforge.storage.yaml_form import read_settings, yaml_text
from reinforge.tools.run import Run
from reinforge.tools.sweep.definitions import Definitions
from reinforge.tools.sweep.gpus import needs_gpu
from reinforge.training.dataset import DatasetConfig
from reinforge.training.differences import Cost
from reinforge.training.estimation.estimate import estimate_return
from reinforge.training.experiment import Experiment
from reinforge.training.forking import forked_experiment
from reinforge.training.results import Evaluation
from reinforge.training.settings import EvaluationSettings
from reinforge.training.trainer import Trainer

RESULT = "score.json"


def finish(
    settings: Mapping[str, Any], folder: Path, episodes: int, parent: Path | None = None, until: int | None = None
) -> None:
    """Trains or resumes the run, and writes its score. Without an env, that is its estimate or its negated loss.

    With a `parent`, the run is its fork, and `settings` are the changes.
    """
    env = settings.get("env") if callable(settings.get("env")) else None
    if RunFolder(folder).config.exists():
        trainer = Trainer.resume(folder, env=env)
    elif parent:
        # A fork that was killed before it wrote its config has left only copies.
        shutil.rmtree(folder / "checkpoints", ignore_errors=True)
        (folder / METRICS).unlink(missing_ok=True)
        trainer = Trainer.fork(parent, run_dir=folder, **settings)
    else:
        trainer = Trainer(Experiment(**settings, run_dir=folder))
    with trainer:
        trainer.train(until)
    run = Run(folder, env)
    excess = 0.0
    if run.experiment.env:
        evaluation = _evaluate(run, episodes)
        score = evaluation.score
        excess = _excess(run, evaluation)
    elif run.experiment.evaluation:
        score = _estimate(run)
    elif "validation_loss" in run.metrics[-1]:
        score = -run.metrics[-1]["validation_loss"]
    else:
        raise DatasetError("the run has no validation loss to be ranked by, as no episode could be held out.")
    replace_text(folder / RESULT, json.dumps({"score": score, "excess": excess}))


def _estimate(run: Run) -> float:
    """A generation of a population may end between two of the run's evaluations."""
    experiment = run.experiment
    last = run.metrics[-1]
    if "evaluation_estimate" in last:
        return float(last["evaluation_estimate"])
    assert experiment.dataset and experiment.evaluation
    policy = run.policy()
    explore = experiment.evaluation.explore
    assert isinstance(policy, NetworkPolicy)
    data = DatasetConfig(experiment.dataset, "", False, experiment.seed).load({"": policy})
    return estimate_return(policy, data.table, 1.0, explore, experiment.seed, data.validation).value


def _excess(run: Run, evaluation: Evaluation) -> float:
    """Returns how far the run is from keeping its limits, as a share of each. It is 0 only if it keeps them all."""
    costs = list(evaluation.costs.values())
    if (run.path / VERDICT).exists():
        # The verdict has more episodes, and ones that did not pick the policy.
        costs = [Cost(**stored) for stored in json.loads((run.path / VERDICT).read_bytes())["costs"].values()]
    excess = sum((cost.high - cost.limit) / (abs(cost.limit) or 1) for cost in costs if not cost.is_within)
    return excess + bool(RunFolder.open(run.path).misses_limits)


def _evaluate(run: Run, episodes: int) -> Evaluation:
    """Plays as the run's own evaluation does."""
    settings = run.experiment.evaluation or EvaluationSettings()
    if run.experiment.evaluation and run.experiment.constraints:
        # Fewer episodes would not show that a policy is within its limits, although the run's own have.
        episodes = max(episodes, settings.episodes)
    return run.evaluate(episodes, explore=settings.explore, simulations=settings.simulations)


def run_here(
    definitions: Definitions,
    settings: Mapping[str, Any],
    folder: Path,
    episodes: int,
    alone: bool,
    parent: Path | None = None,
    until: int | None = None,
) -> None:
    """Calls `finish` in a new process, which writes to the run's log.txt. Raises if that fails."""
    # Runs that share the machine take one core each. The second variable limits `workers: auto`.
    if alone:
        environment = {}
    else:
        environment = {"OMP_NUM_THREADS": "1", "LOKY_MAX_CPU_COUNT": "1"}
    environment |= os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, (folder / "log.txt").open("a+", errors="replace") as log:
        job = Path(scratch, "job")
        job.write_bytes(cloudpickle.dumps((definitions, (settings, folder, episodes, parent, until))))
        # With -c, `__main__` is free for what the user's script or notebook defines.
        command = [sys.executable, "-c", f"from {__name__} import _main; _main()", str(job)]
        process = subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=log, stderr=log)
        assert process.stdin is not None
        with process.stdin:
            code = process.wait()
        if code:
            log.seek(0)
            raise ReinforgeError(f"{['', *log.read().splitlines()][-1]} (exit code {code}, see {log.name})")


class _OnNode:
    """Executes a run on a Ray node. The run comes back as an archive, since the node may not share the sweep's disk."""

    def finish(self, job: bytes, episodes: int, parent: bytes | None, until: int | None) -> bytes:
        definitions, settings = pickle.loads(job)
        definitions.adopt()
        with tempfile.TemporaryDirectory() as scratch:
            parent_folder = None
            if parent:
                parent_folder = Path(scratch, "parent")
                zipfile.ZipFile(io.BytesIO(parent)).extractall(parent_folder)
            finish(settings, Path(scratch, "run"), episodes, parent_folder, until)
            return _archived(Path(scratch, "run"))


def _archived(folder: Path) -> bytes:
    with tempfile.TemporaryDirectory() as scratch:
        return Path(shutil.make_archive(f"{scratch}/archive", "zip", folder)).read_bytes()


def run_on_ray(
    definitions: Definitions,
    settings: Mapping[str, Any],
    folder: Path,
    episodes: int,
    stop: threading.Event,
    parent: Path | None = None,
    until: int | None = None,
) -> None:
    """Calls `finish` on a Ray actor, and unpacks the run into `folder`. Setting `stop` ends the wait."""
    from reinforge.training.cluster.actors import ActorHandle, Lost, Needs, ready, refuse_unmeetable

    experiment = forked_experiment(Run(parent).experiment, settings) if parent else Experiment(**settings)
    needs = Needs(cpus=1, gpus=float(needs_gpu(definitions, experiment, stop)))
    refuse_unmeetable([("run", needs)])
    actor = ActorHandle(needs, 0, _OnNode)
    try:
        parent_archive = _archived(parent) if parent else None
        future = actor.ask("finish", cloudpickle.dumps((definitions, settings)), episodes, parent_archive, until)
        while not ready([future], 0.5):
            if stop.is_set():
                raise Lost("the sweep was interrupted")
        archive = zipfile.ZipFile(io.BytesIO(ActorHandle.answer(future)))
    except Lost as failure:
        raise ReinforgeError(str(failure)) from None
    finally:
        actor.kill()
    if folder.exists():
        # An interrupted earlier attempt is kept as an archive, which reports do not mistake for a run.
        shutil.make_archive(f"{folder}-interrupted-{time.time_ns()}", "zip", folder)
        shutil.rmtree(folder)
    # The score comes last, since it marks the run as finished.
    archive.extractall(folder, sorted(archive.namelist(), key=RESULT.__eq__))
    if parent:
        # The node knew only its own copy of the parent.
        replace_text(folder / PARENT, yaml_text(read_settings(folder / PARENT) | {"path": str(parent.resolve())}))


def _stop_with_the_sweep(pipe: int) -> None:
    os.read(pipe, 1)
    if os.name == "nt":
        # Sending it would end the process at once, without a checkpoint.
        signal.raise_signal(signal.SIGTERM)
    else:
        os.kill(os.getpid(), signal.SIGTERM)


def _main() -> None:
    # On Windows, a library cannot load while a thread waits for the standard input. So the pipe moves elsewhere.
    pipe = os.dup(0)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    threading.Thread(target=_stop_with_the_sweep, args=(pipe,), daemon=True).start()
    definitions, arguments = pickle.loads(Path(sys.argv[1]).read_bytes())
    definitions.adopt()
    finish(*arguments)
