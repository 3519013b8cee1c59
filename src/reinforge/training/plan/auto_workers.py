"""Chooses the number of processes for `workers: auto`, by a timed trial."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from statistics import median
from time import perf_counter
from typing import Any

from reinforge.capture.kernels.library import program_runner
from reinforge.core.errors import EnvError, SettingsError
from reinforge.core.global_randomness import bookmark, global_fingerprint
from reinforge.core.machine import usable_cores
from reinforge.core.python_state import pickled
from reinforge.envs import Adapter, EnvInfo, EnvSource
from reinforge.envs.errors import NeedsThisProcess
from reinforge.envs.module_state import ModuleState
from reinforge.envs.process.restarts import Restarts
from reinforge.envs.stepping import STEPPING
from reinforge.training.devices import pick_device
from reinforge.training.env_config import EnvConfig
from reinforge.training.experiment import Experiment
from reinforge.training.plan.planning import for_whole_run, make_plan
from reinforge.training.stages.collector import Collector

logger = logging.getLogger("reinforge")

_TRIAL_SECONDS = 0.2
_TRIAL_STEPS = 15
_TRIAL_ROLLOUT = 128
# A worker starts in under a second, but takes this long if the env's module imports PyTorch.
_SECONDS_TO_START = 3.0
# A process whose envs take fewer seconds than this for a step spends more on its messages.
_LEAST_SHARE = 20e-6
# If one step of all envs takes more seconds than this, workers help on any machine.
_CLEAR_CASE = 400e-6
# Workers must save at least this share of the time.
_WORTH_WORKERS = 0.1


def processes_to_try(num_envs: int, step_seconds: float, steps: int, cores: int) -> int:
    """Returns the most processes that could pay in a run of `steps` env steps, the trainer's included, or else 0."""
    most = min(cores, num_envs, max(int(num_envs * step_seconds / _LEAST_SHARE), 2))
    envs_each = math.ceil(num_envs / most)
    seconds_saved = steps * step_seconds * (1 - envs_each / num_envs)
    # The slowest process sets the pace, so those that would not lessen its share are left out.
    if seconds_saved > _SECONDS_TO_START:
        return math.ceil(num_envs / envs_each)
    return 0


@contextmanager
def _only_errors_logged() -> Iterator[None]:
    """Hides a trial's warnings, which the run itself repeats."""
    # The first use of the kernels may say that it compiles them, and that is not repeated.
    program_runner()
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


class _Trial:
    """Times collecting with and without workers. It has its own envs and policies, so it leaves the run unchanged."""

    def __init__(self, experiment: Experiment, attributes: Mapping[str, Any], env: EnvInfo) -> None:
        self._experiment = experiment
        self._attributes = attributes
        self._plan = make_plan(experiment, for_whole_run(experiment, env))
        for policy in self._plan.policies.values():
            policy.to(pick_device(experiment.device, policy.spec))

    def _collector(self, env: Adapter) -> Collector:
        return Collector(self._plan.collector_config(), self._plan.policies, env, self._experiment.seed)

    def step_seconds(self, env: Adapter) -> float | None:
        """Times a few steps of one env. It returns None if the env draws from a process's global generators."""
        runner = self._collector(env).runner
        fingerprint = global_fingerprint()
        seconds: list[float] = []
        # The first step does not count.
        while len(seconds) < _TRIAL_STEPS and sum(seconds[1:]) < _TRIAL_SECONDS:
            before = STEPPING.seconds
            runner.collect(1)
            seconds.append(STEPPING.seconds - before)
        # Restoring the episode resets the env, which the few steps may not have done.
        env.load_state_dict(env.state_dict())
        if global_fingerprint() != fingerprint:
            return None
        # Other programs can only make a step slower, so the quickest one varies least from run to run.
        return min(seconds[1:])

    def _rollout_seconds(self, processes: int) -> float:
        config = EnvConfig.of(self._experiment).shared_by(processes)
        with closing(config.open(range(self._experiment.total_envs), Restarts(0), self._attributes)) as env:
            collector = self._collector(env)
            length = min(collector.rollout_length, _TRIAL_ROLLOUT)
            # The first steps are slow, since they record and check the policy's tape.
            collector.runner.collect(_TRIAL_ROLLOUT)
            seconds: list[float] = []
            while len(seconds) < 3 or sum(seconds) < _TRIAL_SECONDS:
                start = perf_counter()
                collector.runner.collect(length)
                seconds.append(perf_counter() - start)
        return median(seconds)

    def best_processes(self, step_seconds: float) -> int:
        """Returns the number of processes that collects fastest, or 0 for this one alone."""
        num_envs = self._experiment.total_envs
        processes = processes_to_try(num_envs, step_seconds, self._experiment.steps, usable_cores())
        if not processes or num_envs * step_seconds > _CLEAR_CASE:
            return processes
        # With quick envs the gain depends on the machine, whose cores may be two halves of one, or busy.
        alone = self._rollout_seconds(0)
        with suppress(NeedsThisProcess, EnvError):
            if self._rollout_seconds(processes) < (1 - _WORTH_WORKERS) * alone:
                return processes
        return 0


def _choose_processes(
    experiment: Experiment, attributes: Mapping[str, Any], env: Adapter, is_unchanged: Callable[[], bool]
) -> int:
    """Runs a trial on an adapter with one env, and closes it. Workers must not change the result."""
    with _only_errors_logged():
        with closing(env):
            # Beside a model that plays in rounds an env's time hardly counts, and a trial would load a second model.
            if env.info.is_one_batch or env.info.plays_in_rounds:
                return 0
            trial = _Trial(experiment, attributes, env.info)
            step_seconds = trial.step_seconds(env)
        if step_seconds is not None and is_unchanged():
            return trial.best_processes(step_seconds)
    logger.info("The envs share something in their process, such as a counter or a global random generator.")
    return 0


def _pickled(source: EnvSource) -> bytes | None:
    return pickled(source.portable())


def _beyond_restoring(source: EnvSource) -> tuple[bytes | None, set[Any]]:
    """Returns what restoring the variables of the user's modules does not undo: the factory, and which variables exist.

    Their values are left out, since equal values need not pickle to the same bytes.
    """
    modules = source.portable().modules
    assert modules is not None
    return _pickled(replace(source, modules=ModuleState({}))), set(modules.values)


def open_fastest(experiment: Experiment, attributes: Mapping[str, Any], restarts: Restarts) -> tuple[Adapter, int]:
    """Opens the training envs where they step fastest. It also returns the number of processes, or 0 for this one."""
    config = EnvConfig.of(experiment)
    indices = range(experiment.total_envs)
    processes = 0
    if min(len(indices), usable_cores()) > 1:
        rewind = bookmark()
        factory = _pickled(config.source)
        held = _beyond_restoring(config.source)
        modules = config.source.portable().modules
        assert modules is not None
        env = config.open(range(1), restarts, attributes)
        # A vector env has all its envs already, and a simulator behind it may not start twice.
        if env.info.sets_num_envs:
            return env, 0
        counts_copies = factory != _pickled(config.source)
        if counts_copies:
            env.close()
        else:
            processes = _choose_processes(experiment, attributes, env, lambda: factory == _pickled(config.source))
        rewind()
        modules.apply()
        if counts_copies and held != _beyond_restoring(config.source):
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
    if processes:
        logger.info(f"`workers: auto` steps the envs in {processes} processes, including this one.")
    else:
        logger.info("`workers: auto` steps the envs in this process, which is fastest for this run.")
    return env, processes
