"""Chooses the number of processes for `workers: auto`, and tells a run without workers if that would help."""

import logging
import pickle
import sys
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from statistics import median
from time import perf_counter
from typing import Any

import cloudpickle

from reinforge.collect.single_agent import UnrollingRunner
from reinforge.core.errors import EnvError, SettingsError
from reinforge.core.global_randomness import bookmark, global_fingerprint
from reinforge.core.limits import usable_cores
from reinforge.envs import Adapter, EnvSource
from reinforge.envs.adapter import NeedsThisProcess
from reinforge.envs.process.costs import Workload, sending_pays
from reinforge.envs.process.restarts import Restarts
from reinforge.training.experiment import Experiment
from reinforge.training.plan.plan import resolve
from reinforge.training.plan.trial import TRIAL_SECONDS, only_errors_logged, seconds_per_step
from reinforge.training.resources import EnvConfig, pick_device
from reinforge.training.stages.collector import Collector

logger = logging.getLogger("reinforge")

_TRIAL_ROLLOUT = 128
# If one step of all envs takes more seconds than this, workers help on any machine.
_CLEAR_CASE = 0.0004
# Workers must save at least this share of the time.
_WORTH_WORKERS = 0.1
_SECONDS_BEFORE_HINT, _ITERATIONS_BEFORE_HINT = 3.0, 5


def can_split(env: Adapter) -> bool:
    # Beside a language model, an env's time hardly counts, and a trial would need a second copy of the model.
    return not (env.sets_num_envs or env.steps_itself or env.plays_in_rounds)


def _workload(collector: Collector, num_envs: int, steps: int, step_seconds: float) -> Workload:
    runner, length = collector.runner, collector.rollout_length
    tape = runner.tape if isinstance(runner, UnrollingRunner) else None
    unrolls = tape is not None and sending_pays(tape, length, num_envs / runner.env.num_envs)
    step_bytes = runner.ready_bytes // runner.env.num_envs
    return Workload(num_envs, steps // num_envs, step_seconds, step_bytes, length if unrolls else 0)


class _Trial:
    """Finds the fastest number of processes. It has its own envs and policies, so it leaves the run unchanged."""

    def __init__(self, experiment: Experiment, attributes: Mapping[str, Any], env: Adapter) -> None:
        self._experiment, self._attributes = experiment, attributes
        self._resolved, self._policies = resolve(experiment, env, experiment.total_envs, None)
        for policy in self._policies.values():
            policy.to(pick_device(experiment.device, policy.spec))

    def _collector(self, env: Adapter) -> Collector:
        return Collector(self._resolved.collector_config(), self._policies, env, self._experiment.seed)

    def workload(self, env: Adapter) -> Workload | None:
        """Times a few steps of one env. It returns None if the env draws from a process's global generators."""
        collector = self._collector(env)
        before = global_fingerprint()
        seconds = seconds_per_step(collector)
        # Restoring the episode resets the env, which the few steps may not have done.
        env.load_state_dict(env.state_dict())
        if global_fingerprint() != before:
            return None
        return _workload(collector, self._experiment.total_envs, self._experiment.steps, seconds)

    def _rollout_seconds(self, processes: int) -> float:
        config = EnvConfig.of(self._experiment).shared_by(processes)
        with closing(config.open(range(self._experiment.total_envs), Restarts(0), self._attributes)) as env:
            collector, seconds = self._collector(env), list[float]()
            length = min(collector.rollout_length, _TRIAL_ROLLOUT)
            # The first steps are slow, since they record and check the policy's tape.
            collector.runner.collect(_TRIAL_ROLLOUT)
            while len(seconds) < 3 or sum(seconds) < TRIAL_SECONDS:
                start = perf_counter()
                collector.runner.collect(length)
                seconds.append(perf_counter() - start)
        return median(seconds)

    def best_processes(self, work: Workload) -> int:
        processes = work.best_processes(usable_cores())
        if not processes or work.num_envs * work.step_seconds > _CLEAR_CASE:
            return processes
        # With quick envs the gain depends on the machine, whose cores may be two halves of one, or busy.
        alone = self._rollout_seconds(0)
        with suppress(NeedsThisProcess, EnvError):
            return processes if self._rollout_seconds(processes) < (1 - _WORTH_WORKERS) * alone else 0
        return 0


def _choose_processes(
    experiment: Experiment, attributes: Mapping[str, Any], env: Adapter, is_unchanged: Callable[[], bool]
) -> int:
    """Runs a trial on an adapter with one env, and closes it. Workers must not change the result."""
    with only_errors_logged():
        with closing(env):
            if not can_split(env):
                return 0
            trial = _Trial(experiment, attributes, env)
            work = trial.workload(env)
        if work is not None and is_unchanged():
            return trial.best_processes(work)
    logger.info("The envs share something in their process, such as a counter or a global random generator.")
    return 0


def _pickled(source: EnvSource) -> bytes | None:
    with suppress(TypeError, pickle.PicklingError):
        return bytes(cloudpickle.dumps(source.portable()))
    return None


def open_fastest(experiment: Experiment, attributes: Mapping[str, Any], restarts: Restarts) -> tuple[Adapter, int]:
    """Opens the training envs where they step fastest. It also returns the number of processes, or 0 for this one."""
    config, indices, processes = EnvConfig.of(experiment), range(experiment.total_envs), 0
    if sys.platform == "linux" and min(len(indices), usable_cores()) > 1:
        rewind, factory = bookmark(), _pickled(config.source)
        modules = config.source.portable().modules
        assert modules is not None
        env = config.open(range(1), restarts, attributes)
        # A vector env has all its envs already, and a simulator behind it may not start twice.
        if env.sets_num_envs:
            return env, 0
        counts_copies = factory != _pickled(config.source)
        if counts_copies:
            env.close()
        else:
            processes = _choose_processes(experiment, attributes, env, lambda: factory == _pickled(config.source))
        rewind()
        modules.apply()
        if counts_copies and factory != _pickled(config.source):
            raise SettingsError(
                "workers: auto has tried one env, and that changed something that its function or class holds, such "
                "as a counter. Give a number of workers, or tell envs apart by the constructor argument `env_index`."
            )
    try:
        env = config.shared_by(processes).open(indices, restarts, attributes)
    except (NeedsThisProcess, EnvError) as error:
        if not processes:
            raise
        logger.warning(f"`workers: auto` steps the envs in this process, since workers cannot: {error}")
        return config.open(indices, restarts, attributes), 0
    logger.info(
        f"`workers: auto` steps the envs in {processes} processes, including this one."
        if processes
        else "`workers: auto` steps the envs in this process, which is fastest for this run."
    )
    return env, processes


class WorkersHint:
    """Watches the first seconds of a run without workers, and says once if `workers: auto` would speed it up."""

    def __init__(self, collector: Collector, total_steps: int) -> None:
        self._collector, self._total_steps = collector, total_steps
        self._is_open = sys.platform == "linux" and can_split(collector.runner.env)
        self._seconds, self._iterations = 0.0, list[tuple[float, float]]()

    def add(self, steps: int, seconds: float, env_seconds: float) -> None:
        """Counts an iteration, which spent `env_seconds` of its time in the envs."""
        if not self._is_open or not steps:
            return
        self._seconds += seconds
        self._iterations.append((seconds / steps, env_seconds / steps))
        if self._seconds < _SECONDS_BEFORE_HINT or len(self._iterations) < _ITERATIONS_BEFORE_HINT:
            return
        self._is_open, num_envs = False, self._collector.runner.env.num_envs
        # The medians leave out the first iterations, which also compile and record.
        per_step, in_envs = map(median, zip(*self._iterations, strict=True))
        work = _workload(self._collector, num_envs, self._total_steps, in_envs)
        processes = work.best_processes(usable_cores())
        if processes and work.seconds_saved(processes) > _WORTH_WORKERS * per_step * self._total_steps:
            logger.info(
                f"The envs take {in_envs / per_step:.0%} of this run's time, on one core. "
                f"`workers: auto` can step them on {processes}."
            )
