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
from reinforge.policy import Policy
from reinforge.training.cluster.session import connected
from reinforge.training.experiment import Experiment
from reinforge.training.stages.advice import advice_on
from reinforge.training.stages.collector import Collector, CollectRequest, CollectResult, NoCollector
from reinforge.training.stages.dataset import fit_statistics, read_dataset
from reinforge.training.stages.evaluator import Evaluator
from reinforge.training.stages.resolve import AgentSpaces, OneAgent, ResolvedExperiment, resolve
from reinforge.training.stages.resources import open_env, pick_device
from reinforge.training.stages.sizing import check_counts
from reinforge.training.stages.updater import Updater, earlier_agent, recorded_for

logger = logging.getLogger("reinforge")


class Collecting(Protocol):
    def collect(self, request: CollectRequest) -> CollectResult: ...

    def configure(self, attributes: Mapping[str, Any]) -> None: ...

    def state_dict(self, episodes: bool = True) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


class Updating(Protocol):
    def learn(self, tables: Mapping[str, Table], progress: Progress) -> dict[str, Any]: ...

    def state_dict(self) -> dict[str, Any]: ...

    def replay_state(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any], replay: Mapping[str, Any]) -> None: ...


@dataclass
class Stages:
    resolved: ResolvedExperiment
    policies: dict[str, Policy]
    collector: Collecting
    updater: Updating
    evaluator: Evaluator


def _total_envs(experiment: Experiment, env: Adapter | None) -> int:
    if env is None or not env.sets_num_envs:
        return experiment.total_envs
    total = env.num_envs * max(experiment.runners, 1)
    if experiment.num_envs not in (None, total):
        raise SettingsError(
            f"num_envs: is {experiment.num_envs}, but the vector env brings {total}. Leave num_envs out."
        )
    return total


def build_stages(
    experiment: Experiment,
    stored: Mapping[str, Any] | None,
    attributes: Mapping[str, Any],
    restarts: Restarts,
    resources: ExitStack,
) -> Stages:
    """`stored` is the policies section of the checkpoint that is being resumed, and `attributes` its envs'."""
    check_counts(experiment)
    cluster, offline, dataset = experiment.cluster, experiment.algorithm.offline, None
    with ExitStack() as only_a_look:
        env = None
        if experiment.env is not None and (experiment.runners or offline):
            env = only_a_look.enter_context(closing(experiment.source(training=True).open(1, experiment.seed)))
        elif experiment.env is not None:
            num_envs = range(experiment.total_envs)
            env = resources.enter_context(closing(open_env(experiment, num_envs, restarts, attributes)))
    spaces: AgentSpaces
    earlier = earlier_agent(experiment, stored) if experiment.dataset else None
    if experiment.dataset and offline:
        dataset = read_dataset(experiment.dataset, env.groups[0] if env else None, earlier)
        spaces = OneAgent(dataset.agent)
    else:
        assert env is not None
        spaces = env
    resolved, policies = resolve(experiment, spaces, _total_envs(experiment, env), stored)
    if not (cluster and cluster.learners):
        for policy in policies.values():
            policy.to(pick_device(experiment.device, policy.spec))
    recorded = recorded_for(resolved, policies, dataset, earlier)
    if recorded and offline and not stored:
        (policy,) = policies.values()
        fit_statistics(policy, recorded, experiment.algorithm.gamma, observations=experiment.init_from is None)

    stages = _on_cluster(resolved, policies, restarts, resources) if cluster else {}
    if "updater" not in stages:
        stages["updater"] = Updater(resolved, policies, dataset=recorded)
    if "collector" not in stages:
        stages["collector"] = (
            NoCollector(resolved) if offline or not env else Collector(resolved, policies, env, experiment.seed)
        )
    stages.setdefault("evaluator", Evaluator(resolved, policies))
    if experiment.evaluation:
        stages["evaluator"].dry_run()
    for advice in advice_on(experiment, policies):
        logger.warning(advice)
    return Stages(resolved, policies, **stages)


def _on_cluster(
    resolved: ResolvedExperiment, policies: dict[str, Policy], restarts: Restarts, resources: ExitStack
) -> dict[str, Any]:
    experiment, settings = resolved.experiment, resolved.experiment.cluster
    assert settings is not None
    # Also finds every part that the actors will ask for by name, before the code is shipped.
    for name, algorithm in resolved.algorithms.items():
        algorithm.build_exploration(policies[name])
    for entry in experiment.entries.values():
        if entry.script:
            find_function(entry.script)
    resolved = replace(resolved, experiment=experiment.portable())
    resources.enter_context(connected(settings.address))

    from reinforge.training.cluster.actors import Needs, refuse_unmeetable
    from reinforge.training.cluster.evaluators import Evaluators
    from reinforge.training.cluster.learners import Learners
    from reinforge.training.cluster.runners import Runners

    evaluators = experiment.evaluation.runners if experiment.evaluation else 0
    if not settings.autoscaling:
        roles = ["runner"] * (settings.runners + evaluators) + ["learner"] * settings.learners
        refuse_unmeetable([(role, Needs.of(settings, role)) for role in roles])
    stages: dict[str, Any] = {}
    if settings.learners:
        stages["updater"] = resources.enter_context(closing(Learners(resolved, policies, restarts)))
    if settings.runners:
        stages["collector"] = resources.enter_context(closing(Runners(resolved, policies, restarts)))
    for stage in stages.values():
        stage.wait_until_up()
    if evaluators:
        stages["evaluator"] = resources.enter_context(closing(Evaluators(resolved, policies, restarts)))
    return stages
