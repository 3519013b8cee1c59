"""The trainer drives the loop, and adds evaluation, callbacks, metrics and checkpoints to it."""

import logging
import math
import sys
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from reinforge.capture import watch_builtin_modules
from reinforge.core.arguments import storable
from reinforge.core.errors import CheckpointError, EnvError, ReinforgeError, SettingsError, TrainingError
from reinforge.core.global_randomness import GlobalRandomness
from reinforge.core.registry import path_of
from reinforge.envs.errors import Interrupted
from reinforge.envs.process.restarts import Restarts
from reinforge.policy import Policy
from reinforge.storage import trackers  # noqa: F401 - registers their names
from reinforge.storage.folder import VERDICT, RunFolder
from reinforge.storage.metrics import MetricsLog, read_metrics
from reinforge.training.best import BestCheckpoint, score_of, scoring_digest
from reinforge.training.build import build_stages
from reinforge.training.callbacks import Callbacks
from reinforge.training.diagnosis import diagnose
from reinforge.training.display import Display, show_messages
from reinforge.training.experiment import Experiment
from reinforge.training.forking import Fork
from reinforge.training.interrupts import DeferredInterrupts
from reinforge.training.loop import Loop
from reinforge.training.plan.plan import Plan
from reinforge.training.saved import Saved
from reinforge.training.starts import NewRun, Resume, Start
from reinforge.training.state import all_sections, playable_sections, restore
from reinforge.training.stretching import moved_schedules
from reinforge.training.verdict import give_verdict

logger = logging.getLogger("reinforge")

_MOST_STEPS_BETWEEN_ROWS = 1000


class Trainer:
    """Trains one iteration at a time. Use it in `with`, which saves a last checkpoint and closes the envs."""

    def __init__(self, experiment: Experiment | Mapping[str, Any] | Start) -> None:
        start = _as_start(experiment)
        asked = start.experiment
        show_messages(asked.log_level)
        self._until: float = asked.steps
        self._saved_steps = 0
        self._has_unsaved_attributes = False
        self._unlogged: dict[str, Any] | None = None
        self._notes: dict[str, list[float]] = {}
        self._stop_reason: str | None = None
        self._started = False
        # This is false during an iteration, so it stays false if one fails, and the half-changed state is not saved.
        self._is_usable = True
        self._callbacks = Callbacks(self, asked.callbacks)
        self._services = [part.build() for part in asked.trackers]
        self._randomness = GlobalRandomness.of_run(asked.seed)
        with ExitStack() as resources, self._randomness:
            saved = start.read(resources)
            restarts = Restarts(asked.max_restarts)
            self._plan, stages = build_stages(asked, saved, restarts, resources)
            self._loop = Loop(stages, self._plan, restarts)
            self._evaluator = stages.evaluator
            self._scoring = scoring_digest(self._plan.experiment)
            best_score = score_of(start.best, self._scoring, stages)
            if saved:
                self._restore(saved, start.refusal(saved))

            self._folder = start.open_folder(_label(self._plan), resources)
            self._best = BestCheckpoint(self._folder, self._scoring, best_score)
            self.experiment = self._plan.experiment.changed(run_dir=self._folder.path)
            """The settings, with every default filled in."""
            for service in self._services:
                service.start(self._folder.path, self.experiment.model_dump(mode="json"))
                resources.callback(service.close)
            start.settle(self._folder, lambda: self._sections(episodes=True))
            self._folder.write_config(self.experiment.as_config())
            self._log = resources.enter_context(closing(MetricsLog(self._folder.path, self.steps)))
            self._resources = resources.pop_all()

    @classmethod
    def resume(
        cls,
        path: str | Path,
        *,
        steps: int | None = None,
        env: str | Callable[..., Any] | None = None,
        callbacks: Sequence[Any] | None = None,
        baseline: Any = None,
        teacher: Any = None,
    ) -> Self:
        """Continues a run from its newest whole checkpoint. Schedules stretch to a new total of `steps`."""
        folder = RunFolder.open(path)
        return cls(Resume(folder, steps=steps, env=env, callbacks=callbacks, baseline=baseline, teacher=teacher))

    @classmethod
    def fork(
        cls,
        path: str | Path,
        *,
        run_dir: str | Path | None = None,
        checkpoint: str | int = "latest",
        reset: Collection[str] = (),
        **changes: Any,
    ) -> Self:
        """Starts a new run from a checkpoint of another, with changed settings. It takes the arguments of `fork`."""
        return cls(Fork(RunFolder.open(path), checkpoint, reset, changes | {"run_dir": run_dir}))

    def _restore(self, saved: Saved, refusal: str) -> None:
        try:
            restore(self._loop, self._plan, saved)
        except CheckpointError as error:
            raise CheckpointError(f"{refusal}: {error}") from None
        state = saved.training
        self._saved_steps = self.steps
        if saved.keep.generators:
            self._randomness.load_state_dict(state["randomness"])
        keep = saved.keep
        if keep.settings and state["scoring"] not in (None, self._scoring):
            keep = replace(keep, scores=False)
        self._callbacks.load_state_dict(state["callbacks"], keep)
        for line in moved_schedules(self._plan, self.steps, state["total"]):
            logger.info(line)

    @property
    def steps(self) -> int:
        """The steps that the run has done."""
        return self._loop.steps

    @property
    def policies(self) -> dict[str, Policy]:
        """The policies in training, by name. A change to one applies from the next iteration."""
        watch_builtin_modules()
        return dict(self._loop.stages.policies)

    @property
    def run_dir(self) -> Path:
        """The run's folder."""
        return self._folder.path

    def log(self, name: str, value: float) -> None:
        """Adds a metric to the next row, as the mean of the values given until then."""
        self._notes.setdefault(name, []).append(float(value))

    def set_env(self, **attributes: Any) -> None:
        """Sets attributes of every training env, from the next rollout on. They are set again on resuming."""
        self._loop.set_env(storable(attributes, data=False))
        self._has_unsaved_attributes = self.steps > 0

    def stop(self, reason: str = "it was asked to") -> None:
        """Ends `train` after the present iteration."""
        self._stop_reason = reason

    def iterate(self) -> dict[str, Any]:
        """Collects one rollout, learns from it, and returns the metrics."""
        if not self._is_usable:
            raise ReinforgeError(f"this trainer is closed or has failed. Resume {self.run_dir} to go on.")
        before = self.steps
        experiment = self.experiment

        def due(every: int | None, default: int) -> bool:
            every = every or max(default, 1)
            return self.steps // every > before // every or before < experiment.steps <= self.steps

        with self._randomness:
            if not self._started:
                self._callbacks.notify("on_start")
                self._started = True
            if self._until <= experiment.steps <= before:
                self._until = math.inf
                logger.warning(f"Iterating beyond the run's {experiment.steps:,} steps: schedules stay at their ends.")
            metrics = self._collect_and_learn()
            if self._evaluator and experiment.evaluation and due(experiment.evaluation.every, experiment.steps // 10):
                snapshots = {}
                if self._loop.pool:
                    snapshots = self._loop.pool.weights
                began = time.perf_counter()
                self._evaluator.submit(self.steps, playable_sections(self._loop, self._plan), snapshots)
                metrics |= self._loop.stats.add_evaluation(time.perf_counter() - began)
            evaluated = self._take_evaluations(metrics, wait=self.steps >= self._until)
            self._callbacks.notify("on_iteration", dict(metrics))
            if self._stop_reason:
                evaluated |= self._take_evaluations(metrics, wait=True)
            metrics |= {name: sum(values) / len(values) for name, values in self._notes.items() if name != "steps"}
            if evaluated or due(None, min(experiment.steps // 100, _MOST_STEPS_BETWEEN_ROWS)):
                self._write_row()
            if due(experiment.checkpoint_every, experiment.steps // 10):
                self.save()
        return dict(metrics)

    def _collect_and_learn(self) -> dict[str, Any]:
        self._is_usable = False
        try:
            metrics, episodes = self._loop.iterate()
        except (EnvError, TrainingError) as error:
            if isinstance(error, EnvError) and self.steps > self._saved_steps:
                self._save(episodes=False)
            self._name_last_checkpoint(error)
            raise
        self._is_usable = True
        self._unlogged = metrics
        if self._callbacks.members:
            for episode in episodes:
                self._callbacks.notify("on_episode_end", episode)
        return metrics

    def _name_last_checkpoint(self, error: ReinforgeError) -> None:
        saved = self._folder.checkpoints()
        if saved:
            error.args = (f"{error} The last good checkpoint is {saved[-1]}.",)

    def _take_evaluations(self, metrics: dict[str, Any], wait: bool) -> bool:
        if not self._evaluator:
            return False
        results = self._evaluator.take(wait)
        for steps, evaluation, sections in results:
            self._best.offer(steps, evaluation, sections)
            self._loop.multipliers.note_evaluation(evaluation.costs)
            if "evaluation_steps" in metrics:
                earlier = {name: metrics.pop(name) for name in list(metrics) if name.startswith("evaluation_")}
                metrics.setdefault("earlier_evaluations", []).append(earlier)
            metrics |= evaluation.metrics() | {"evaluation_steps": steps}
            self._callbacks.notify("on_evaluation", evaluation)
        return bool(results)

    def _write_row(self) -> None:
        row = self._unlogged
        if row is not None:
            self._log.write(row)
            self._unlogged = None
            self._notes = {}
            self._loop.stats.start_row()
            for service in self._services:
                service.write(row)

    def train(self, until: int | None = None) -> None:
        """Iterates up to `until` steps, by default the experiment's, and saves. Ctrl-C and SIGTERM save too."""
        total = self.experiment.steps
        if until is not None and until > total:
            raise SettingsError(f"until: is {until:,}, beyond the experiment's {total:,} steps")
        self._until = total if until is None else until
        self._stop_reason = None
        if self.steps >= self._until:
            logger.info(f"{self.run_dir} has done its {self._until:,} steps. Give a larger `steps` to go on.")
            return
        logger.info(f"Training {self._plan.label} in {self.run_dir}")
        with DeferredInterrupts() as interrupts, self._randomness:
            with Display(self.steps, total) as display, suppress(Interrupted):
                while self.steps < self._until and interrupts.received is None and not self._stop_reason:
                    metrics = self.iterate()
                    if self._unlogged is None:
                        display.show(metrics)
            if self._stop_reason:
                logger.info(f"Stopped, as {self._stop_reason}.")
            if self.steps > self._saved_steps:
                self.save()
            if self.steps:
                logger.info(f"Saved {self._folder.checkpoints()[-1]}")
            else:
                logger.info("Nothing was trained.")
        if self.steps >= total or self._stop_reason:
            self._conclude()

    def _conclude(self) -> None:
        """Says what looks wrong with the finished run, and last of all how good its policy is."""
        for finding in diagnose(read_metrics(self.run_dir), self._folder.read_config()):
            logger.warning(finding)
        if self.experiment.baseline or self.experiment.constraints:
            words, is_within = give_verdict(self.experiment, self._folder)
            logger.log(logging.INFO if is_within else logging.WARNING, words)

    def save(self) -> Path:
        """Writes a checkpoint, and returns its folder."""
        if not self._is_usable:
            raise ReinforgeError("this trainer is closed or has failed, so it has nothing to save.")
        return self._save(episodes=True)

    def _sections(self, episodes: bool) -> dict[str, Any]:
        own = {
            "randomness": self._randomness.state_dict(),
            "callbacks": self._callbacks.state_dict(),
            "scoring": self._scoring,
        }
        return all_sections(self._loop, self._plan, episodes, own)

    def _saved_policies(self) -> tuple[int, list[int | None]] | None:
        """Returns the steps of the latest checkpoint, and the checksums of its policies."""
        try:
            latest = self._folder.checkpoint("latest")
        except CheckpointError:
            return None
        return latest.steps, latest.checksums_of("policies")

    def _save(self, episodes: bool) -> Path:
        before = self._saved_policies()
        try:
            self._write_row()
            self._log.sync()
            path = self._folder.save(self.steps, self._sections(episodes), self.experiment.keep_checkpoints)
        except CheckpointError as error:
            self._name_last_checkpoint(error)
            raise
        self._saved_steps = self.steps
        self._has_unsaved_attributes = False
        if self._saved_policies() != before:
            # An earlier verdict is about a policy that has been replaced.
            (self.run_dir / VERDICT).unlink(missing_ok=True)
        self._callbacks.notify("on_checkpoint", path)
        return path

    def close(self) -> None:
        """Saves a checkpoint if there is unsaved progress, and closes the envs."""
        is_usable = self._is_usable
        started = self._started
        self._started = False
        # Saving is worth another try after a failure to write, but a second failure must not hide the first.
        already_raised = []
        if isinstance(sys.exception(), CheckpointError):
            already_raised.append(CheckpointError)
        with self._resources:
            try:
                if is_usable and (self.steps > self._saved_steps or self._has_unsaved_attributes):
                    with suppress(*already_raised):
                        self.save()
            finally:
                self._is_usable = False
            if started:
                self._callbacks.notify("on_end")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _as_start(given: Experiment | Mapping[str, Any] | Start) -> Start:
    if isinstance(given, Start):
        return given
    if isinstance(given, Experiment):
        return NewRun(given)
    return NewRun(Experiment(**given))


def _label(plan: Plan) -> str:
    experiment = plan.experiment
    if experiment.dataset and not experiment.env:
        env = Path(experiment.dataset.path[0]).stem
    elif isinstance(experiment.env, str):
        env = experiment.env
    else:
        env = path_of(experiment.env)
    return f"{env.rpartition(':')[2].rpartition('<locals>.')[2]}-{plan.label.lower()}"
