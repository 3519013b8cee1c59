"""Plays an env with an untrained policy: once to survey its values, and again to see whether it is reproducible."""

import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np
import torch

from reinforge.collect import Rollout, Runner
from reinforge.core.errors import EnvError
from reinforge.core.global_randomness import GlobalRandomness
from reinforge.envs import Adapter
from reinforge.policy import Policy
from reinforge.spaces.leaves import Array
from reinforge.spaces.ragged import flattened
from reinforge.tools.check.audits import Auditor
from reinforge.tools.check.report import Report
from reinforge.tools.check.survey import Survey
from reinforge.training.experiment import Experiment
from reinforge.training.plan.planning import make_plan
from reinforge.training.stages.collector import Collector

Progress = Callable[[str, int], Iterator[int]]
"""A function that takes a title and a total, and counts up to the total while it shows the progress."""

_STEPS_OF_SECOND_COPY = 100


def _runner(experiment: Experiment, env: Adapter) -> Runner:
    """Returns a runner with the same untrained policy each time. It has no connectors, so rows hold the raw values."""
    torch.default_generator.manual_seed(0)
    entries = {key: entry.changed(connectors=None) for key, entry in experiment.entries.items()}
    plain = experiment.changed(connectors=(), policies=entries or experiment.policies)
    # Use the run's own number of envs, since settings such as an exploration's spread are checked against it.
    plan = make_plan(plain, replace(env.info, num_envs=max(env.num_envs, experiment.total_envs)))
    return Collector(plan.collector_config(), plan.policies, env, experiment.seed).runner


def _checksum_of(column: Array) -> int:
    if column.dtype.hasobject:
        column = np.array([_checksum_of(part) for part in flattened(column)])
    return zlib.crc32(column.tobytes())


def _checksum(rollout: Rollout) -> list[int]:
    return [_checksum_of(column) for table in rollout.tables.values() for column in table.columns.values()]


def _repeats(
    experiment: Experiment, expected: list[list[int]], steps: Iterator[int], seed: int, second_copy: bool
) -> bool:
    """Returns whether the env plays as it did before. With `second_copy`, another copy takes steps in between."""
    source = experiment.source(training=True)
    own = GlobalRandomness(seed)
    others = GlobalRandomness(0)
    with ExitStack() as resources:
        with own:
            runner = _runner(experiment, resources.enter_context(closing(source.open(1, experiment.seed))))
        if second_copy:
            with others:
                second = _runner(experiment, resources.enter_context(closing(source.open(1, experiment.seed, 1))))
        for step in steps:
            with own:
                if _checksum(runner.collect(1)) != expected[step]:
                    return False
            if second_copy and step < _STEPS_OF_SECOND_COPY:
                with others:
                    second.collect(1)
    return True


def check_env(
    experiment: Experiment, policies: Mapping[str, Policy], steps: int, report: Report, progress: Progress, copies: bool
) -> None:
    """Plays the env and adds the findings to the report. `copies` says whether training runs several in one process."""
    auditor = Auditor()
    played = []
    source = replace(experiment.source(training=True), observer=auditor)
    try:
        with GlobalRandomness(1), closing(source.open(1, experiment.seed)) as env:
            runner = _runner(experiment, env)
            survey = Survey(env, policies)
            for _ in progress("Playing", steps):
                rollout = runner.collect(1)
                survey.add(rollout)
                played.append(_checksum(rollout))
    except EnvError:
        if auditor.finding is None:
            raise
    if auditor.finding is not None:
        # Nothing else that such an env gives can be trusted.
        report.problems.append(auditor.finding)
        return
    survey.conclude(report, experiment.evaluation.max_steps if experiment.evaluation else None)

    def repeats(title: str, seed: int, second_copy: bool) -> bool:
        try:
            return _repeats(experiment, played, progress(title, steps), seed, second_copy)
        except EnvError:  # Copies that disturb each other may well raise an error.
            if second_copy:
                return False
            raise

    # A different global seed reveals an env that draws from the global generators.
    if repeats("Playing again", 2, copies):
        return
    if not copies or not repeats("Playing again, alone", 2, False):
        report.problems.append(
            "The same seed and actions gave different episodes, so a run cannot be resumed exactly. "
            "Call super().reset(seed=seed) in reset, and draw all random numbers from self.np_random. "
            "A TensorEnv takes them from `noise`."
        )
        if (
            not copies
            or not repeats("Playing with the same global seed", 1, False)
            or repeats("Playing again", 1, True)
        ):
            return
    report.problems.append(
        "Copies of the env in one process disturb each other: it played differently while a second copy took steps. "
        f"They seem to share a simulator. Give each a process of its own, with workers={experiment.total_envs} and "
        f"num_envs={experiment.total_envs}."
    )
