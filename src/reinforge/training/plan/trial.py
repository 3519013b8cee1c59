"""Times an env before a run starts, for `workers: auto`."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from reinforge.capture.kernels.library import program_runner
from reinforge.envs.stepping import STEPPING
from reinforge.training.stages.collector import Collector

logger = logging.getLogger("reinforge")

TRIAL_SECONDS = 0.2
_TRIAL_STEPS = 15


@contextmanager
def only_errors_logged() -> Iterator[None]:
    """Hides a trial's warnings, which the run itself repeats."""
    # The first use of the kernels may say that it compiles them, and that is not repeated.
    program_runner()
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def seconds_per_step(collector: Collector) -> float:
    """Returns the time that the collector's envs take for one step together. The first step does not count."""
    seconds = list[float]()
    while len(seconds) < _TRIAL_STEPS and sum(seconds[1:]) < TRIAL_SECONDS:
        before = STEPPING.seconds
        collector.runner.collect(1)
        seconds.append(STEPPING.seconds - before)
    # Other programs can only make a step slower, so the quickest one varies least from run to run.
    return min(seconds[1:])
