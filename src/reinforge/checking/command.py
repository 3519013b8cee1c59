"""Checks what an experiment would train on."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import closing

from reinforge.checking.description import describe
from reinforge.checking.env import check_env
from reinforge.checking.report import Report
from reinforge.envs.restarts import Restarts
from reinforge.errors import EnvError
from reinforge.evaluation import rehearse
from reinforge.experiment import Experiment
from reinforge.global_randomness import GlobalRandomness
from reinforge.policy import Policy
from reinforge.stages.advice import advice_on
from reinforge.stages.equipment import open_env
from reinforge.stages.plan import make_plan

logger = logging.getLogger("reinforge")

_SECONDS_BETWEEN_LINES = 3


def _progress(title: str, total: int) -> Iterator[int]:
    began = shown = time.monotonic()
    for step in range(total):
        if (now := time.monotonic()) - shown >= _SECONDS_BETWEEN_LINES and step:
            left, shown = (total - step) * (now - began) / step, now
            logger.info(f"{title}: {step:,} of {total:,} steps, {left:,.0f} s left. --steps sets their number.")
        yield step


def _starts_as_in_training(experiment: Experiment, policies: dict[str, Policy], report: Report) -> bool:
    """Makes as many envs at once as one of training's processes would, and evaluation's beside them."""
    worlds = range(-(-experiment.worlds // max(experiment.runners, 1)))
    logger.info("Making the envs as training would.")
    try:
        with GlobalRandomness(1), closing(open_env(experiment, worlds, Restarts(0), {})):
            if experiment.evaluation and not experiment.runners:
                rehearse(experiment, policies)
    except EnvError as error:
        report.problems.append(str(error))
        return False
    return True


def _check_env(experiment: Experiment, steps: int, report: Report, show: Callable[[str], None]) -> None:
    with GlobalRandomness(1), closing(experiment.source(training=True).open(1, experiment.seed)) as env:
        policies = make_plan(experiment, env, env.worlds if env.brings_worlds else experiment.worlds)[1]
    lines = [line for it in policies.items() for line in describe(*it)]
    report.description += lines
    show("\n".join(lines))
    report.notes += advice_on(experiment, policies)
    starts = _starts_as_in_training(experiment, policies, report)
    evaluates_here = experiment.evaluation and not (
        experiment.evaluation.env or experiment.workers or experiment.cluster
    )
    copies = starts and not env.brings_worlds and bool(evaluates_here or not experiment.isolates_envs)
    check_env(experiment, policies, steps, report, _progress, copies)


def check(experiment: Experiment, steps: int, show: Callable[[str], None] = lambda text: None) -> Report:
    """`show` gets each part of the description as soon as it is known, since playing a slow env takes minutes."""
    report = Report()
    try:
        _check_env(experiment, steps, report, show)
    except EnvError as error:
        report.problems.append(f"{error} Training would stop here.")
        report.cause = error.__cause__
    return report
