"""Collect, update, evaluate, save."""

import logging
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from reinforge.envs.restarts import Restarts
from reinforge.errors import CheckpointError, EnvError, ReinforgeError, SettingsError, TrainingError
from reinforge.experiment import Experiment
from reinforge.global_randomness import GlobalRandomness
from reinforge.league.pool import Pool
from reinforge.learner import Progress
from reinforge.parts import path_of
from reinforge.policy import Policy
from reinforge.seeding import derive_seed
from reinforge.stages.collector import Order, merge_metrics
from reinforge.stages.evaluator import Verdict
from reinforge.stages.plan import Plan
from reinforge.storage.checkpoint import REPLAY, Checkpoint
from reinforge.storage.folder import RunFolder
from reinforge.storage.metrics import MetricsLog
from reinforge.storage.policies import policies_section, restore_policies
from reinforge.training.assembly import assemble
from reinforge.training.display import Display, show_messages
from reinforge.training.interrupts import DeferredInterrupts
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
        self._version = 0
        self._until = experiment.steps
        self._restarts = Restarts(experiment.max_restarts)
        self._tally = Tally()
        self._pool = Pool(experiment.self_play) if experiment.self_play else None
        self._randomness = GlobalRandomness(derive_seed(experiment.seed, "global"))
        saved = folder and folder.newest_whole(_Saved.read)
        with ExitStack() as resources, self._randomness:
            stages = assemble(experiment, saved.policies if saved else None, self._restarts, resources)
            self._plan, self._policies = stages.plan, stages.policies
            self._collector, self._updater, self._evaluator = stages.collector, stages.updater, stages.evaluator
            if folder and saved:
                self._restore(saved)
                folder.rewind(self.steps)
            elif folder:
                logger.warning(f"{folder.path} has no checkpoint, so the run starts from its beginning.")
            self._folder = folder or RunFolder.create(experiment.run_dir, _label(self._plan))
            self.experiment = self._plan.experiment.model_copy(update={"run_dir": self._folder.path})
            """The settings, with every default filled in."""
            self._folder.write_config(self.experiment.as_config())
            self._log = resources.enter_context(closing(MetricsLog(self._folder.path, self.steps)))
            self._resources = resources.pop_all()

    def _restore(self, saved: "_Saved") -> None:
        state, self.steps = saved.training, saved.checkpoint.steps
        if self._plan.experiment.steps < min(self.steps, state["total"]):
            raise SettingsError(f"steps: is the run's new total, but {self.steps:,} steps are done already")
        for name, now in self._layout().items():
            if state["layout"][name] != now:
                raise CheckpointError(f"the run had {state['layout'][name]} {name}, and now has {now}.")
        restore_policies(self._policies, saved.policies)
        self._saved_steps, self._best_return, self._version = self.steps, state["best_return"], state["version"]
        self._restarts.resume(state["restarts"])
        self._updater.load_state_dict(state["updater"], saved.checkpoint.read_replay())
        self._collector.load_state_dict(state["collector"])
        self._tally.load_state_dict(state["tally"])
        self._randomness.load_state_dict(state["randomness"])
        if self._pool and saved.pool:
            self._pool.load_state_dict(saved.pool)

    def _layout(self) -> dict[str, int]:
        experiment = self._plan.experiment
        learners = experiment.cluster.learners if experiment.cluster else 0
        return {
            "envs": self._plan.worlds,
            "workers": experiment.workers,
            "runners": experiment.runners,
            "learners": learners,
        }

    @property
    def policies(self) -> dict[str, Policy]:
        return dict(self._policies)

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
                self._evaluator.submit(self.steps, self._sections(), self._pool.weights if self._pool else {})
            verdicts = self._evaluator.take(wait=self.steps >= self._until)
            for verdict in verdicts:
                metrics |= self._judge(verdict)
            if verdicts or due(None, min(experiment.steps // 100, _MOST_STEPS_BETWEEN_ROWS)):
                self._write_row()
            if due(experiment.checkpoint_every, experiment.steps // 10):
                self.save()
        return dict(metrics)

    def _order(self) -> Order:
        order = Order(self.steps, min(self.steps / self.experiment.steps, 1.0), self._version)
        if (pool := self._pool) is None:
            return order
        pool.keep_up(self.steps, self.experiment.steps, {name: self._policies[name] for name in self._plan.algorithms})
        return replace(order, chances=pool.chances(), snapshots=pool.weights)

    def _collect_and_learn(self) -> dict[str, Any]:
        started, order = time.perf_counter(), self._order()
        harvest = self._collector.collect(order)
        collected = time.perf_counter()
        learned = self._updater.learn(harvest.tables, Progress(self.steps, self.steps + harvest.steps, order.share))
        self.steps, self._version = self.steps + harvest.steps, self._version + 1
        self._tally.add(harvest.episodes, harvest.steps, collected - started, time.perf_counter() - collected)
        engine = merge_metrics([{"engine": it["engine"]} for it in (harvest.metrics, learned)])
        metrics = {"steps": self.steps, **self._tally.metrics(), **harvest.metrics, **learned, **engine}
        if self.experiment.workers or self.experiment.cluster:
            metrics["restarts"] = self._restarts.total
        return metrics | (self._pool.record(harvest.results) if self._pool else {})

    def _sections(self) -> dict[str, Any]:
        sections = {"policies": policies_section(self._policies, self._plan.algorithms)}
        return sections | ({"pool": self._pool.state_dict()} if self._pool else {})

    def _judge(self, verdict: Verdict) -> dict[str, float]:
        if self._best_return is None or verdict.evaluation.score >= self._best_return:
            self._best_return = verdict.evaluation.score
            self._folder.save(verdict.steps, verdict.sections, keep=1, best=True)
        return verdict.evaluation.metrics() | {"evaluation_steps": verdict.steps}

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
        until = self._until = total if until is None else until
        if self.steps >= until:
            logger.info(f"{self.run_dir} has done its {until:,} steps. Give a larger `steps` to go on.")
            return
        logger.info(f"Training {self._plan.label} in {self.run_dir}")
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
        state = {
            "total": self.experiment.steps,
            "layout": self._layout(),
            "restarts": self._restarts.total,
            "version": self._version,
            "best_return": self._best_return,
            "updater": self._updater.state_dict(),
            "collector": self._collector.state_dict(episodes),
            "tally": self._tally.state_dict(),
            "randomness": self._randomness.state_dict(),
        }
        sections = self._sections() | {"training": state}
        if replay := self._updater.replay_state():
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


class _Saved(NamedTuple):
    checkpoint: Checkpoint
    policies: dict[str, Any]
    training: dict[str, Any]
    pool: dict[str, Any] | None

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> Self:
        pool = checkpoint.read("pool") if checkpoint.has("pool") else None
        return cls(checkpoint, checkpoint.read("policies"), checkpoint.read("training"), pool)


def _label(plan: Plan) -> str:
    experiment = plan.experiment
    env = Path(experiment.dataset.path[0]).stem if experiment.dataset and not experiment.env else experiment.env
    env = env if isinstance(env, str) else path_of(env)
    return f"{env.rpartition(':')[2].rpartition('<locals>.')[2]}-{plan.label.lower()}"
