"""Executes one run of a sweep, in a process of its own."""

import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import cloudpickle

from reinforge.core.errors import DatasetError, ReinforgeError
from reinforge.core.files import replace_text
from reinforge.core.processes import python_path
from reinforge.policy import NetworkPolicy
from reinforge.storage.folder import VERDICT, RunFolder
from reinforge.storage.metrics import METRICS
from reinforge.tools.run import Run
from reinforge.tools.sweep.definitions import Definitions
from reinforge.training.dataset import DatasetConfig
from reinforge.training.differences import Cost
from reinforge.training.estimation.estimate import estimate_return
from reinforge.training.experiment import Experiment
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
    environment |= os.environ | {"PYTHONPATH": python_path()}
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
