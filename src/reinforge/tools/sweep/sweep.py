"""Runs the trials of a sweep side by side, and picks up where an earlier call stopped."""

import importlib
import json
import logging
import math
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from reinforge.core.errors import CheckpointError, ReinforgeError, SettingsError
from reinforge.core.files import replace_text
from reinforge.core.limits import SWEEP_RUNS, refuse_above
from reinforge.core.merge import with_word
from reinforge.core.settings import InvalidSettings
from reinforge.storage.folder import RunFolder
from reinforge.storage.yaml_form import read_settings, yaml_text
from reinforge.tools.sweep.code import refuse_changed_code
from reinforge.tools.sweep.definitions import Definitions, described
from reinforge.tools.sweep.jobs import RESULT, run_here
from reinforge.tools.sweep.on_ray import run_on_ray
from reinforge.tools.sweep.ranking import Trial
from reinforge.tools.sweep.search import Choices, Grid, Range, Search
from reinforge.training.cluster.session import connected
from reinforge.training.experiment import Experiment

logger = logging.getLogger("reinforge")


@dataclass(frozen=True)
class Sweep:
    """The settings that all runs share, the values to try, and the number of episodes that score a run."""

    base: dict[str, Any]
    grid: dict[str, Any]
    search: dict[str, Any]
    episodes: int

    def settings(self, choices: Choices, seed: int) -> dict[str, Any]:
        """Returns the settings of one run. `seed` is added to the base's."""
        settings = self.base
        for name, value in choices.items():
            settings = with_word(settings, name, value)
        return settings | {"seed": settings.get("seed", 0) + seed}

    def takes_fractions(self, name: str, span: Range) -> bool:
        """Returns whether the setting takes floats and not just integers.

        The setting's type decides. For an untyped argument of the env or of a part, the way its range is written does.
        """

        def problems(value: Any) -> int:
            try:
                Experiment(**self.settings({name: value}, 0))
            except InvalidSettings as error:
                return len(error.problems)
            return 0

        if problems("text") == problems(span.low):
            return isinstance(span.low + span.high, float)
        return problems(span.low + min(0.5, (span.high - span.low) / 2)) <= problems(span.low)


def check_samples(sweep: Sweep, samples: Sequence[Choices], on_ray: bool) -> None:
    """Raises for a wrong setting before any run starts."""
    for choices in samples:
        settings = sweep.settings(choices, 0)
        experiment = Experiment(**settings)
        if experiment.run_dir:
            raise SettingsError("run_dir: is set by the sweep, from --out and --ray")
        if on_ray and experiment.cluster:
            raise SettingsError("cluster: is set by the sweep, from --out and --ray")
        if experiment.env:
            experiment.source().portable()
        elif not (experiment.algorithm.ranks_by_validation_loss or experiment.evaluation):
            raise SettingsError(
                f"env: is needed to rank runs of {experiment.algorithm.label}, whose losses cannot be. To rank them by "
                "their estimated returns instead, set evaluation.every."
            )
        elif experiment.dataset and not experiment.dataset.validation:
            raise SettingsError(
                "dataset.validation: is 0, so runs would be ranked by how well they learned it by heart."
            )
        # Import the modules that settings name, since only imported modules are shipped to a cluster.
        for module in re.findall(r'"([\w.]+):[\w.]+"', json.dumps(settings, default=str, skipkeys=True)):
            with suppress(ImportError):
                importlib.import_module(module)


@contextmanager
def opened(
    claim: dict[str, Any], out: Path, jobs: int, ray: str | None
) -> Iterator[tuple[ThreadPoolExecutor, Callable[..., None]]]:
    """Locks the sweep's folder, and yields the threads that wait for runs and the function that executes one."""
    definitions = Definitions.of(claim)
    description = described(claim)
    with ExitStack() as resources:
        resources.enter_context(RunFolder.create(out, "").locked())
        file = out / "sweep.yaml"
        if not file.exists():
            replace_text(file, yaml_text(description))
        elif read_settings(file) != description:
            raise SettingsError(f"--out: {out} holds another sweep. Only --seeds, --trials and --jobs may change.")
        refuse_changed_code(claim, out)
        if ray is not None:
            resources.enter_context(connected(ray))
        # The threads must have ended before Ray does.
        pool = ThreadPoolExecutor(jobs)
        stop = threading.Event()
        resources.callback(pool.shutdown, cancel_futures=True)
        resources.callback(stop.set)
        if ray is None:
            yield pool, partial(run_here, definitions, alone=jobs == 1)
        else:
            yield pool, partial(run_on_ray, definitions, stop=stop)


def _trial(plan: Grid | Search, out: Path, number: int) -> Trial:
    folder = out / f"trial-{number:03}"
    file = folder / "choices.yaml"
    if not file.exists():
        folder.mkdir(exist_ok=True)
        replace_text(file, yaml_text(described(plan.ask(number))))
    if isinstance(plan, Grid):
        # The file only describes any classes and arrays among its values.
        return Trial(folder, plan.ask(number))
    return Trial(folder, read_settings(file))


def score_of(run: Callable[..., None], settings: Mapping[str, Any], folder: Path, episodes: int) -> tuple[float, float]:
    """Returns the run's score and its excess over its limits, after executing it if it has no score yet."""
    if not (folder / RESULT).exists():
        run(settings, folder, episodes)
    try:
        stored = json.loads((folder / RESULT).read_bytes())
        score = float(stored["score"])
        excess = float(stored.get("excess", 0))
    except (ValueError, KeyError, TypeError):
        raise CheckpointError(f"{folder / RESULT} is damaged. Delete it, and the run is scored again.") from None
    if not math.isfinite(score):
        raise ReinforgeError(f"{folder} scored {score}, which cannot be ranked.")
    return score, excess


def run_sweep(sweep: Sweep, out: Path, seeds: int, trials: int | None, jobs: int, ray: str | None) -> list[Trial]:
    """Runs the sweep, and returns its trials, best first.

    A trial that fails does not stop the others, and is tried again by the next call.
    """
    if bool(sweep.search) != bool(trials) or (sweep.search and sweep.grid):
        raise SettingsError("--search goes with --trials, and not with --grid. It takes lists too.")
    size = trials or math.prod(len(values) for values in sweep.grid.values() if isinstance(values, list))
    refuse_above(f"--seeds and {'--trials' if trials else '--grid'}", size * seeds, SWEEP_RUNS, " runs")
    plan: Grid | Search
    if trials:
        plan = Search(sweep.search, trials, sweep.takes_fractions)
    else:
        plan = Grid(sweep.grid)
    check_samples(sweep, plan.samples, ray is not None)
    started: list[Trial] = []
    running: dict[Future[tuple[float, float]], Trial] = {}
    with opened(vars(sweep), out, jobs, ray) as (pool, run):
        while running or len(started) < plan.size:
            while len(running) < jobs and len(started) < plan.size:
                trial = _trial(plan, out, len(started))
                started.append(trial)
                for seed in range(seeds):
                    settings = sweep.settings(trial.choices, seed)
                    folder = trial.folder / f"seed-{settings['seed']}"
                    future = pool.submit(score_of, run, settings, folder, sweep.episodes)
                    running[future] = trial
            for done in wait(running, return_when=FIRST_COMPLETED).done:
                trial = running.pop(done)
                try:
                    score, excess = done.result()
                    trial.scores.append(score)
                    trial.excesses.append(excess)
                except ReinforgeError as error:
                    trial.failures += 1
                    logger.warning(f"A run of {trial.folder.name} failed: {error}")
                if len(trial.scores) == seeds:
                    plan.tell(trial.choices, trial.merit)
                    logger.info(str(trial))
    return sorted(started, key=lambda trial: (-trial.failures, trial.merit), reverse=True)
