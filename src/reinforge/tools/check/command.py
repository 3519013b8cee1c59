"""Runs the checks on the env and the dataset that an experiment would train on."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

from reinforge.algorithms import Algorithm
from reinforge.core.errors import DatasetError, EnvError
from reinforge.core.global_randomness import GlobalRandomness
from reinforge.core.settings import Count, Settings
from reinforge.envs import EnvInfo
from reinforge.envs.process.restarts import Restarts
from reinforge.policy import Policy
from reinforge.tools.check.dataset import check_dataset
from reinforge.tools.check.env import check_env
from reinforge.tools.check.report import Report
from reinforge.tools.given import given_settings
from reinforge.tools.run import EnvLike
from reinforge.training.dataset import earlier_agent
from reinforge.training.display import show_messages
from reinforge.training.dry_run import dry_run
from reinforge.training.env_config import EnvConfig
from reinforge.training.evaluation_config import EvaluationConfig
from reinforge.training.experiment import Experiment
from reinforge.training.plan.advice import advice_on
from reinforge.training.plan.auto_algorithm import with_algorithm_chosen
from reinforge.training.plan.episodes import with_evaluation
from reinforge.training.plan.planning import make_plan, plan_with_conversations
from reinforge.training.plan.sizing import check_counts
from reinforge.training.stages.collector import Collector, CollectRequest

logger = logging.getLogger("reinforge")

_SECONDS_BETWEEN_LINES = 3


class _Length(Settings):
    steps: Count


def _progress(title: str, total: int) -> Iterator[int]:
    began = shown = time.monotonic()
    for step in range(total):
        now = time.monotonic()
        if now - shown >= _SECONDS_BETWEEN_LINES and step:
            left = (total - step) * (now - began) / step
            shown = now
            logger.info(f"{title}: {step:,} of {total:,} steps, {left:,.0f} s left. --steps sets their number.")
        yield step


def _try_teacher(experiment: Experiment) -> None:
    """Lets the teacher take the steps of a first rollout, as it will in training."""
    with GlobalRandomness(1), closing(experiment.source(training=True).open(1, experiment.seed)) as env:
        plan = make_plan(experiment, env.info)
        Collector(plan.collector_config(), plan.policies, env, experiment.seed).collect(CollectRequest(0, 0.0, 0))


def _starts_as_in_training(experiment: Experiment, policies: dict[str, Policy], report: Report) -> bool:
    """Returns whether as many envs can be open at once as in one training process, with evaluation's beside them."""
    indices = range(math.ceil(experiment.total_envs / max(experiment.runners, 1)))
    logger.info("Making the envs as training would.")
    try:
        with GlobalRandomness(1), closing(EnvConfig.of(experiment).open(indices, Restarts(0), {})):
            if experiment.evaluation and not experiment.runners:
                dry_run(EvaluationConfig.of(experiment, experiment.evaluation), policies)
        if experiment.teacher is not None:
            _try_teacher(experiment)
    except EnvError as error:
        report.problems.append(str(error))
        return False
    return True


def _describe(experiment: Experiment, env: EnvInfo, report: Report) -> dict[str, Policy]:
    with GlobalRandomness(1):
        policies = make_plan(experiment, env).policies
    report.description += [line for name, policy in policies.items() for line in policy.describe(name)]
    report.notes += advice_on(policies)
    return policies


def _check_conversations(experiment: Experiment, env: EnvInfo | None, report: Report) -> None:
    try:
        with GlobalRandomness(1):
            plan = plan_with_conversations(experiment, env, None)
        assert plan.conversations is not None
        table, _, held_out = plan.conversations.load(plan.policies)
    except DatasetError as error:
        report.problems.append(str(error))
        return
    written = sum(valid.sum() for valid in table["valid"])
    report.description.append(
        f"{len(table):,} conversations, of which {len(held_out):,} are held out, with {written:,} tokens to learn"
    )
    report.description += [line for name, policy in plan.policies.items() for line in policy.describe(name)]


def _has_copies_in_one_process(experiment: Experiment) -> bool:
    evaluation = experiment.evaluation
    apart = experiment.fixed_workers or experiment.cluster
    return not experiment.isolates_envs or bool(evaluation and not evaluation.env and not apart)


def _check(experiment: Experiment, steps: int, report: Report, show: Callable[[str], None]) -> None:
    check_counts(experiment)
    experiment = with_evaluation(experiment)
    env = None
    if experiment.env is not None:
        with GlobalRandomness(1), closing(experiment.source(training=True).open(1, experiment.seed)) as adapter:
            env = adapter.info
    if experiment.dataset and experiment.network.language_model:
        _check_conversations(experiment, env, report)
    elif experiment.dataset:
        logger.info("Reading the dataset.")
        dataset = check_dataset(
            experiment.dataset, env.groups[0] if env else None, report, earlier_agent(experiment, None)
        )
        if dataset and experiment.algorithm.offline:
            _describe(experiment, EnvInfo(1, [dataset.agent]), report)
    if env is None or experiment.algorithm.offline:
        show("\n".join(report.description))
        return
    if not env.sets_num_envs:
        env = replace(env, num_envs=experiment.total_envs)
    policies = _describe(experiment, env, report)
    show("\n".join(report.description))
    starts = _starts_as_in_training(experiment, policies, report)
    copies = starts and not env.sets_num_envs and _has_copies_in_one_process(experiment)
    check_env(experiment, policies, steps, report, _progress, copies)


def to_check(settings: Mapping[str, Any]) -> Experiment:
    """Behaviour cloning accepts any dataset, so the user need not choose an algorithm in order to check one."""
    if settings.get("dataset") is not None:
        settings = {"algorithm": "bc", **settings}
    return Experiment(**settings)


def check(
    env: EnvLike | Experiment | None = None,
    algorithm: Algorithm | str | Mapping[str, Any] | None = None,
    *,
    steps: int = 1200,
    show: Callable[[str], None] | None = None,
    **settings: Any,
) -> Report:
    """Tries an env for `steps` steps, or reads a dataset, as `reinforge check` does. It takes settings as `train` does.

    The result has lists of `problems` and `notes`, and the lines of a `description` of the data and the policy. `show`
    gets that description as soon as it is known, since playing a slow env takes minutes.
    """
    steps = _Length(steps=steps).steps
    experiment = to_check(given_settings(env, algorithm, settings))
    show_messages(experiment.log_level)
    report = Report(steps=None if experiment.algorithm.offline else steps)
    try:
        _check(with_algorithm_chosen(experiment)[0], steps, report, show or (lambda text: None))
    except EnvError as error:
        report.problems.append(f"{error} Training would stop here.")
        report.cause = error.__cause__
    return report
