"""Collect, update, evaluate, save."""

import logging
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, Self

from reinforge.envs import EnvSource
from reinforge.errors import EnvError, ReinforgeError, SettingsError, TrainingError
from reinforge.evaluation import evaluate
from reinforge.experiment import Experiment
from reinforge.learner import Progress
from reinforge.parts import path_of
from reinforge.policy import Policy
from reinforge.seeding import GlobalRandomness, derive_seed
from reinforge.storage.checkpoint import REPLAY, Checkpoint
from reinforge.storage.folder import RunFolder
from reinforge.storage.metrics import MetricsLog
from reinforge.storage.policies import policies_section
from reinforge.training.display import Display, show_messages
from reinforge.training.interrupts import DeferredInterrupts
from reinforge.training.setup import Setup, assign, open_env
from reinforge.training.tally import Tally

logger = logging.getLogger("reinforge")

_MOST_STEPS_BETWEEN_ROWS = 1000


def stored_experiment(folder: RunFolder, **changes: Any) -> Experiment:
    given = {name: value for name, value in changes.items() if value is not None}
    return Experiment(**folder.read_config() | {"run_dir": folder.path} | given)


class Trainer:
    """Trains step by step. Use it in `with`, which saves what is unsaved and closes the envs."""

    def __init__(self, experiment: Experiment | Mapping[str, Any]) -> None:
        experiment = experiment if isinstance(experiment, Experiment) else Experiment(**experiment)
        RunFolder.refuse_existing(experiment.run_dir)
        self._start(experiment, None)

    @classmethod
    def resume(cls, path: str | Path, *, steps: int | None = None, env: str | Callable[..., Any] | None = None) -> Self:
        """Continues a run from its newest whole checkpoint. Schedules stretch to a new total of `steps`."""
        trainer, folder = cls.__new__(cls), RunFolder.open(path)
        trainer._start(stored_experiment(folder, steps=steps, env=env), folder)
        return trainer

    def _start(self, experiment: Experiment, folder: RunFolder | None) -> None:
        show_messages(experiment.log_level)
        self.steps = 0
        """Env steps so far."""
        self._saved_steps = 0
        self._best_return: float | None = None
        self._unlogged: dict[str, Any] | None = None
        # False from the start of an iteration to its end, and so for good once one has failed.
        self._sound = True
        self._tally = Tally()
        self._randomness = GlobalRandomness(derive_seed(experiment.seed, "global"))
        with ExitStack() as resources, self._randomness:
            self._setup = Setup(experiment, resources.enter_context(closing(open_env(experiment))))
            if folder is not None:
                self._restore(folder, experiment.steps)
            self._folder = folder or RunFolder.create(experiment.run_dir, _label(experiment))
            self.experiment = self._setup.resolved.model_copy(update={"run_dir": self._folder.path})
            """The settings, with every default filled in."""
            self._folder.write_config(self.experiment.model_dump(mode="json"))
            self._log = resources.enter_context(closing(MetricsLog(self._folder.path, self.steps)))
            self._resources = resources.pop_all()

    def _restore(self, folder: RunFolder, total: int) -> None:
        def read(checkpoint: Checkpoint) -> tuple[Checkpoint, Any, Any]:
            return checkpoint, checkpoint.read("policies"), checkpoint.read("training")

        if (loaded := folder.newest_whole(read)) is None:
            logger.warning(f"{folder.path} has no checkpoint, so the run starts from its beginning.")
            return
        checkpoint, policies, state = loaded
        self.steps = checkpoint.steps
        if total < min(self.steps, state["total"]):
            raise SettingsError(f"steps: is the run's new total, but {self.steps:,} steps are done already")
        self._saved_steps, self._best_return = self.steps, state["best_return"]
        self._setup.load_state_dict(state, policies)
        self._setup.load_replay(checkpoint.read_replay())
        self._tally.load_state_dict(state["tally"])
        self._randomness.load_state_dict(state["randomness"])
        folder.rewind(self.steps)

    @property
    def policies(self) -> dict[str, Policy]:
        return dict(self._setup.policies)

    @property
    def run_dir(self) -> Path:
        return self._folder.path

    def iterate(self) -> dict[str, Any]:
        """Collects one rollout and learns from it. Returns the metrics."""
        if not self._sound:
            raise ReinforgeError(f"this trainer is closed or has failed. Resume {self.run_dir} to go on.")
        before, experiment = self.steps, self.experiment
        self._sound = False
        with self._randomness:
            try:
                metrics = self._collect_and_learn()
            except (EnvError, TrainingError) as error:
                if isinstance(error, EnvError) and self.steps > self._saved_steps:
                    self._save(episodes=False)
                saved = self._folder.checkpoints()
                error.args = (f"{error} The last good checkpoint is {saved[-1]}." if saved else str(error),)
                raise
            self._sound = True

            def due(every: int | None, default: int) -> bool:
                every = every or max(default, 1)
                return self.steps // every > before // every or before < experiment.steps <= self.steps

            self._unlogged = metrics
            if experiment.evaluation and due(experiment.evaluation.every, experiment.steps // 10):
                metrics |= self._evaluate()
                self._write_row()
            if due(None, min(experiment.steps // 100, _MOST_STEPS_BETWEEN_ROWS)):
                self._write_row()
            if due(experiment.checkpoint_every, experiment.steps // 10):
                self.save()
        return dict(metrics)

    def _collect_and_learn(self) -> dict[str, Any]:
        setup, started = self._setup, time.perf_counter()
        share = min(self.steps / self.experiment.steps, 1.0)
        losses: dict[str, float] = {}
        for lane in setup.runner.lanes.values():
            losses |= lane.begin(self.steps, share)
        rollout = setup.runner.collect(self.experiment.algorithm.rollout_length)
        collected = time.perf_counter()
        progress = Progress(self.steps, self.steps + rollout.steps, share)
        for name, table in rollout.tables.items():
            losses |= setup.learners[name].learn(table, progress)
            setup.runner.lanes[name].version += 1
        self.steps = progress.steps
        self._tally.add(rollout.episodes, rollout.steps, collected - started, time.perf_counter() - collected)
        return {"steps": self.steps, **self._tally.metrics(), "engine": setup.engine, **losses}

    def _evaluate(self) -> dict[str, float]:
        experiment, settings = self.experiment, self.experiment.evaluation
        assert settings is not None
        result = evaluate(
            EnvSource(experiment.env, experiment.env_args | settings.env_args),
            self._setup.policies,
            assign,
            episodes=settings.episodes,
            worlds=self._setup.runner.env.worlds,
            explore=settings.explore,
            seed=experiment.seed,
            engine=experiment.engine,
        )
        if self._best_return is None or result.mean_return >= self._best_return:
            self._best_return = result.mean_return
            self._folder.save(self.steps, {"policies": policies_section(self._setup.policies)}, keep=1, best=True)
        return {"evaluation_return": result.mean_return, "evaluation_length": result.mean_length}

    def _write_row(self) -> None:
        if self._unlogged is not None:
            self._log.write(self._unlogged)
            self._unlogged = None
            self._tally.start_row()

    def train(self, until: int | None = None) -> None:
        """Iterates up to `until` steps, by default the experiment's, and saves. Ctrl-C and SIGTERM save too."""
        total = self.experiment.steps
        if until is not None and until > total:
            raise SettingsError(f"until: is {until:,}, beyond the experiment's {total:,} steps")
        until = total if until is None else until
        if self.steps >= until:
            logger.info(f"{self.run_dir} has done its {until:,} steps. Give a larger `steps` to go on.")
            return
        logger.info(f"Training {self.experiment.algorithm.label} in {self.run_dir}")
        with DeferredInterrupts() as interrupts, self._randomness:
            with Display(self.steps, total) as display:
                while self.steps < until and interrupts.received is None:
                    metrics = self.iterate()
                    if self._unlogged is None:
                        display.show(metrics)
            logger.info(f"Saved {self.save()}")

    def save(self) -> Path:
        """Writes a checkpoint, unless these steps have one. Returns its folder."""
        if not self._sound:
            raise ReinforgeError("this trainer is closed or has failed, so it has nothing to save.")
        return self._save(episodes=True)

    def _save(self, episodes: bool) -> Path:
        self._write_row()
        state = self._setup.state_dict(episodes) | {
            "total": self.experiment.steps,
            "best_return": self._best_return,
            "tally": self._tally.state_dict(),
            "randomness": self._randomness.state_dict(),
        }
        sections = {"policies": policies_section(self._setup.policies), "training": state}
        if replay := self._setup.replay_state():
            sections[REPLAY] = replay
        path = self._folder.save(self.steps, sections, self.experiment.keep_checkpoints)
        self._saved_steps = self.steps
        return path

    def close(self) -> None:
        with self._resources:
            if self._sound and self.steps > self._saved_steps:
                self.save()
            self._sound = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _label(experiment: Experiment) -> str:
    env = experiment.env if isinstance(experiment.env, str) else path_of(experiment.env)
    return f"{env.rpartition(':')[2].rpartition('<locals>.')[2]}-{experiment.algorithm.label.lower()}"
