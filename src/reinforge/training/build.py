"""Builds the stages of an experiment, each in this process or on the cluster."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Any, Protocol

from reinforge.core.keep import Keep
from reinforge.data.table import OfflineData, Table
from reinforge.envs import Adapter, EnvInfo
from reinforge.envs.process.restarts import Restarts
from reinforge.learner import Progress
from reinforge.multiagent.pool import Weights
from reinforge.policy import NetworkPolicy, Policy
from reinforge.training.cluster.config import ClusterConfig
from reinforge.training.cluster.session import connected
from reinforge.training.dataset import DatasetConfig, earlier_agent, fit_statistics, read_dataset
from reinforge.training.devices import pick_device, respect_cpu_limit
from reinforge.training.dry_run import dry_run, refuse_sharing_with_training
from reinforge.training.env_config import EnvConfig
from reinforge.training.evaluation_config import EvaluationConfig, baseline_of
from reinforge.training.experiment import Experiment
from reinforge.training.plan.advice import advice_on
from reinforge.training.plan.auto_workers import open_fastest
from reinforge.training.plan.episodes import with_evaluation
from reinforge.training.plan.plan import Plan
from reinforge.training.plan.planning import for_whole_run, make_plan, plan_with_conversations
from reinforge.training.plan.sides import with_sides
from reinforge.training.plan.sizing import check_counts
from reinforge.training.plan.teaching import with_imitation
from reinforge.training.saved import Saved
from reinforge.training.settings import EvaluationSettings
from reinforge.training.stages.collector import Collector, CollectRequest, CollectResult
from reinforge.training.stages.estimator import Estimator
from reinforge.training.stages.evaluator import EvaluationResult, Evaluator
from reinforge.training.stages.offline_collector import OfflineCollector
from reinforge.training.stages.updater import ByLearner, Updater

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

    def states(self) -> ByLearner: ...

    def replays(self) -> ByLearner: ...

    def restore(self, states: ByLearner, replays: ByLearner, keep: Keep) -> None: ...


class Evaluating(Protocol):
    """What the trainer needs of an evaluator, which plays in this process or on Ray, or estimates from logs."""

    def dry_run(self) -> None:
        """Raises now if evaluating would fail later."""

    def submit(self, steps: int, sections: dict[str, Any], snapshots: Mapping[int, Weights]) -> None:
        """Starts an evaluation of the policies as they are now."""

    def take(self, wait: bool) -> list[EvaluationResult]:
        """Returns the finished evaluations, oldest first. With `wait`, it first waits for all that were submitted."""


@dataclass
class Stages:
    """The policies of a run, and the three stages that work on them."""

    policies: dict[str, Policy]
    collector: Collecting
    updater: Updating
    evaluator: Evaluating | None
    processes: int
    """The number of processes that `workers: auto` has chosen."""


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
    config = EnvConfig.of(experiment)
    if processes:
        config = config.shared_by(processes)
    return config.open(range(experiment.total_envs), restarts, attributes), processes or 0


def _plan(experiment: Experiment, env: EnvInfo | None, saved: Saved | None) -> tuple[Plan, OfflineData | None]:
    """Returns the plan, with its policies on their device, and the dataset in their units if there is one."""
    stored = saved.policies if saved else None
    # A fork may take up self-play, and its episodes then start anew.
    if env and not (saved and saved.keep.episodes):
        experiment = with_sides(experiment, env)
    experiment = with_imitation(with_evaluation(experiment))
    whole = None
    if env:
        whole = for_whole_run(experiment, env)
    earlier = None
    dataset = None
    if experiment.dataset and experiment.network.language_model:
        plan = plan_with_conversations(experiment, whole, stored)
    else:
        if experiment.dataset:
            earlier = earlier_agent(experiment, stored)
        if experiment.dataset and experiment.algorithm.offline:
            dataset = read_dataset(experiment.dataset, env.groups[0] if env else None, earlier)
            whole = EnvInfo(whole.num_envs if whole else experiment.total_envs, [dataset.agent])
        assert whole is not None
        plan = make_plan(experiment, whole, stored)
    if not experiment.learners:
        for policy in plan.policies.values():
            policy.to(pick_device(experiment.device, policy.spec, env.device if env else "cpu"))
    config = plan.dataset_config()
    if not isinstance(config, DatasetConfig):
        return plan, config.load(plan.policies) if config else None
    data = config.load(plan.policies, dataset, earlier)
    if (dataset or experiment.algorithm.takes_demonstrations) and not stored:
        (policy,) = plan.policies.values()
        fit_statistics(policy, data, experiment.algorithm.gamma, observations=experiment.init_from is None)
    return plan, data


def build_stages(
    experiment: Experiment, saved: Saved | None, restarts: Restarts, resources: ExitStack
) -> tuple[Plan, Stages]:
    """Plans a run and builds its stages. They fit the checkpoint `saved`, but do not have its state yet."""
    check_counts(experiment)
    respect_cpu_limit()
    offline = experiment.algorithm.offline
    attributes: dict[str, Any] = {}
    chosen_processes = None
    if saved:
        attributes = saved.attributes
        chosen_processes = saved.processes
    env, processes = _open_envs(experiment, attributes, chosen_processes, restarts)
    if env and not (experiment.runners or offline):
        resources.callback(env.close)
    plan, data = _plan(experiment, env.info if env else None, saved)
    experiment = plan.experiment
    policies = plan.policies

    evaluation = None
    if experiment.evaluation and experiment.env:
        is_new_run = saved is None and experiment.init_from is None
        is_resumed = saved is not None and saved.keep.settings
        evaluation = EvaluationConfig.of(experiment, experiment.evaluation)
        evaluation = replace(evaluation, is_new_run=is_new_run, tries_costs=not is_resumed)
    collector, updater, evaluator = _start_on_cluster(plan, evaluation, restarts, resources)
    updater = updater or Updater(plan.updater_config(), policies, data)
    if offline or env is None:
        collector = OfflineCollector(experiment.steps, experiment.algorithm.rollout_length)
    else:
        collector = collector or Collector(plan.collector_config(), policies, env, experiment.seed)
    if experiment.evaluation and data and not experiment.env:
        (policy,) = policies.values()
        assert isinstance(policy, NetworkPolicy)
        evaluator = Estimator(policy, data, experiment.evaluation.explore, experiment.seed)
    if evaluation and not evaluator:
        evaluator = Evaluator(evaluation, policies)
    if evaluator:
        evaluator.dry_run()
    if evaluation and evaluation.limits and evaluation.tries_costs and evaluation.settings.has_other_env:
        # The training env must give the costs as well.
        on_training_env = EvaluationSettings(max_steps=evaluation.settings.max_steps)
        dry_run(replace(EvaluationConfig.of(experiment, on_training_env), baselines={}), policies)
    has_one_env_here = env and env.num_envs == 1 and not (offline or experiment.cluster)
    if evaluation and evaluation.settings.env is None and has_one_env_here and plan.env.may_share_state:
        refuse_sharing_with_training(evaluation)
    for advice in advice_on(policies):
        logger.warning(advice)
    return plan, Stages(policies, collector, updater, evaluator, processes)


def _start_on_cluster(
    plan: Plan,
    evaluation: EvaluationConfig | None,
    restarts: Restarts,
    resources: ExitStack,
) -> tuple[Collecting | None, Updating | None, Evaluating | None]:
    """Starts the stages that the experiment wants as Ray actors. The others are None."""
    experiment = plan.experiment
    policies = plan.policies
    settings = experiment.cluster
    if settings is None:
        return None, None, None
    # Connecting ships the user's modules that are imported by then, so every part and env is looked up first.
    for name, algorithm in plan.algorithms.items():
        policy = policies[name]
        if isinstance(policy, NetworkPolicy):
            algorithm.build_exploration(policy)
    for player in (*experiment.training_players, *experiment.baseline.values()):
        baseline_of(player, "a player", {})
    envs = None
    if settings.runners:
        envs = EnvConfig.of(experiment)
        envs = replace(envs, source=envs.source.portable())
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
        learners = Learners(cluster, plan.updater_config(), plan.dataset_config(), policies, restarts)
        resources.callback(learners.close)
    if envs:
        runners = RunnerGroup(cluster, plan.collector_config(), envs, policies, restarts)
        resources.callback(runners.close)
    for stage in (learners, runners):
        if stage:
            stage.wait_until_up()
    if evaluations:
        evaluators = resources.enter_context(closing(Evaluators(cluster, evaluations, policies, restarts)))
    return runners, learners, evaluators
