"""Builds the stages of an experiment, each in this process or on the cluster."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Any, Protocol

from reinforge.core.errors import SettingsError
from reinforge.core.parts import find_function
from reinforge.data.table import Table
from reinforge.envs import Adapter
from reinforge.envs.process.restarts import Restarts
from reinforge.learner import Progress
from reinforge.multiagent.matches import Matches
from reinforge.multiagent.sides import Sides
from reinforge.policy import Policy
from reinforge.training.cluster.config import ClusterConfig
from reinforge.training.cluster.session import connected
from reinforge.training.dataset import OfflineCollector, earlier_agent, fit_statistics, read_dataset
from reinforge.training.evaluation import EvaluationConfig, refuse_sharing_with_training, with_episodes_counted
from reinforge.training.experiment import Experiment
from reinforge.training.plan.advice import advice_on
from reinforge.training.plan.auto_workers import open_fastest
from reinforge.training.plan.plan import OneAgent, Plan, resolve
from reinforge.training.plan.sizing import check_counts
from reinforge.training.resources import EnvConfig, pick_device, respect_cpu_limit
from reinforge.training.stages.collector import Collector, CollectRequest, CollectResult
from reinforge.training.stages.evaluator import Estimator, Evaluator
from reinforge.training.stages.updater import Updater

logger = logging.getLogger("reinforge")


class Collecting(Protocol):
    """What the loop needs of a collector, which runs in this process or on Ray."""

    def collect(self, request: CollectRequest) -> CollectResult: ...

    def configure(self, attributes: Mapping[str, Any]) -> None: ...

    def state_dict(self, episodes: bool = True) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


class Updating(Protocol):
    """What the loop needs of an updater, which runs in this process or on Ray."""

    def learn(self, tables: Mapping[str, Table], progress: Progress) -> dict[str, Any]: ...

    def state_dict(self) -> dict[str, Any]: ...

    def replay_state(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any], replay: Mapping[str, Any]) -> None: ...


@dataclass
class Stages:
    """The policies of a run, and the three stages that work on them."""

    policies: dict[str, Policy]
    collector: Collecting
    updater: Updating
    evaluator: Evaluator | None
    processes: int
    """The number of processes that `workers: auto` has chosen."""
    num_envs: int


def _total_envs(experiment: Experiment, env: Adapter | None) -> int:
    if env is None or not env.sets_num_envs:
        return experiment.total_envs
    total = env.num_envs * max(experiment.runners, 1)
    if experiment.num_envs not in (None, total):
        raise SettingsError(
            f"num_envs: is {experiment.num_envs}, but the vector env brings {total}. Leave num_envs out."
        )
    return total


def _open_envs(
    experiment: Experiment, attributes: Mapping[str, Any], processes: int | None, restarts: Restarts
) -> tuple[Adapter | None, int]:
    """Opens the training envs. If this process will not step them, it makes one only to see its spaces."""
    if experiment.env is None:
        return None, 0
    if experiment.runners or experiment.algorithm.offline:
        with closing(experiment.source(training=True).open(1, experiment.seed)) as closed:
            return closed, 0
    if experiment.workers == "auto" and processes is None:
        return open_fastest(experiment, attributes, restarts)
    config = EnvConfig.of(experiment).shared_by(processes) if processes else EnvConfig.of(experiment)
    return config.open(range(experiment.total_envs), restarts, attributes), processes or 0


def _with_sides(experiment: Experiment, env: Adapter) -> Experiment:
    """Returns the experiment with self-play's sides named, if there are more than two and so may be partners."""
    self_play = experiment.self_play
    if self_play is None or self_play.sides is not None or len(Sides(env.agents).names) <= 2:
        return experiment
    config = EvaluationConfig.of(experiment, experiment.settings_to_play(1, explore=True))
    with closing(config.host) as host:
        teams = Matches(host, config.seed, experiment.engine).sides.teams
    logger.info(f"The sides of the game are {' against '.join('+'.join(team) for team in teams)}.")
    return experiment.model_copy(update={"self_play": self_play.model_copy(update={"sides": teams})})


def build_stages(
    experiment: Experiment,
    stored: Mapping[str, Any] | None,
    attributes: Mapping[str, Any],
    processes: int | None,
    restarts: Restarts,
    resources: ExitStack,
) -> tuple[Plan, Stages]:
    """Builds the stages of a new run, or of one that resumes.

    On resuming, `stored` is the checkpoint's policies section, `attributes` is what `set_env` had set, and `processes`
    is what `workers: auto` had chosen.
    """
    check_counts(experiment)
    respect_cpu_limit()
    (env, processes), offline = _open_envs(experiment, attributes, processes, restarts), experiment.algorithm.offline
    if env and not (experiment.runners or offline):
        resources.callback(env.close)
    if env and stored is None:
        experiment = _with_sides(experiment, env)
    if experiment.evaluation and experiment.env:
        counted = with_episodes_counted(experiment, experiment.evaluation)
        experiment = experiment.model_copy(update={"evaluation": counted})
    earlier, dataset = earlier_agent(experiment, stored) if experiment.dataset else None, None
    if experiment.dataset and offline:
        dataset = read_dataset(experiment.dataset, env.groups[0] if env else None, earlier)
    spaces = OneAgent(dataset.agent) if dataset else env
    assert spaces is not None
    resolved, policies = resolve(experiment, spaces, _total_envs(experiment, env), stored)
    experiment = resolved.experiment
    if not experiment.learners:
        for policy in policies.values():
            policy.to(pick_device(experiment.device, policy.spec, env.device if env else "cpu"))
    data = config.load(policies, dataset, earlier) if (config := resolved.dataset_config()) else None
    if data and offline and not stored:
        (policy,) = policies.values()
        fit_statistics(policy, data, experiment.algorithm.gamma, observations=experiment.init_from is None)

    evaluation = None
    if experiment.evaluation and experiment.env:
        is_new_run = stored is None and experiment.init_from is None
        evaluation = replace(EvaluationConfig.of(experiment, experiment.evaluation), is_new_run=is_new_run)
    collector, updater, evaluator = _start_on_cluster(resolved, policies, evaluation, restarts, resources)
    updater = updater or Updater(resolved.updater_config(), policies, data)
    if offline or env is None:
        collector = OfflineCollector(experiment.steps, experiment.algorithm.rollout_length)
    else:
        collector = collector or Collector(resolved.collector_config(), policies, env, experiment.seed)
    if experiment.evaluation and data and not experiment.env:
        evaluator = Estimator(next(iter(policies.values())), data, experiment.evaluation.explore, experiment.seed)
    if evaluation and not evaluator:
        evaluator = Evaluator(evaluation, policies)
    if evaluator:
        evaluator.dry_run()
    has_one_env_here = env and env.num_envs == 1 and not (offline or experiment.cluster)
    if evaluation and evaluation.settings.env is None and env and has_one_env_here and env.may_share_state:
        refuse_sharing_with_training(evaluation)
    for advice in advice_on(policies):
        logger.warning(advice)
    return resolved, Stages(policies, collector, updater, evaluator, processes, resolved.num_envs)


def _start_on_cluster(
    resolved: Plan,
    policies: dict[str, Policy],
    evaluation: EvaluationConfig | None,
    restarts: Restarts,
    resources: ExitStack,
) -> tuple[Collecting | None, Updating | None, Evaluator | None]:
    """Starts the stages that the experiment wants as Ray actors. The others are None."""
    experiment, settings = resolved.experiment, resolved.experiment.cluster
    if settings is None:
        return None, None, None
    # Connecting ships the user's modules that are imported by then, so every part and env is looked up first.
    for name, algorithm in resolved.algorithms.items():
        algorithm.build_exploration(policies[name])
    for entry in experiment.entries.values():
        if entry.script:
            find_function(entry.script)
    envs = EnvConfig.of(experiment) if settings.runners else None
    envs = envs and replace(envs, source=envs.source.portable())
    evaluations = []
    if evaluation:
        evaluations = [evaluation.for_actor(number) for number in range(evaluation.settings.runners)]
    resources.enter_context(connected(settings.address))

    from reinforge.training.cluster.actors import Needs, refuse_unmeetable
    from reinforge.training.cluster.evaluators import Evaluators
    from reinforge.training.cluster.learners import Learners
    from reinforge.training.cluster.runners import RunnerGroup

    if not settings.autoscaling:
        roles = ["runner"] * (settings.runners + len(evaluations)) + ["learner"] * settings.learners
        refuse_unmeetable([(role, Needs.of(settings, role)) for role in roles])
    specs = {name: policy.spec for name, policy in policies.items()}
    cluster = ClusterConfig(
        settings, specs, experiment.device, experiment.seed, experiment.env_timeout, experiment.max_restarts
    )
    runners = learners = evaluators = None
    if settings.learners:
        learners = Learners(cluster, resolved.updater_config(), resolved.dataset_config(), policies, restarts)
        resources.callback(learners.close)
    if envs:
        runners = RunnerGroup(cluster, resolved.collector_config(), envs, policies, restarts)
        resources.callback(runners.close)
    for stage in (learners, runners):
        if stage:
            stage.wait_until_up()
    if evaluations:
        evaluators = resources.enter_context(closing(Evaluators(cluster, evaluations, policies, restarts)))
    return runners, learners, evaluators
