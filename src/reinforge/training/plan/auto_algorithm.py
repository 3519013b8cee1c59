"""Looks at the env for `algorithm: auto`, and puts the choice into the experiment."""

import logging
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from reinforge.algorithms.auto import Auto, Task
from reinforge.core.global_randomness import GlobalRandomness
from reinforge.core.registry import name_of
from reinforge.core.settings import dotted
from reinforge.language import planning as language
from reinforge.policy.connectors import REWARD_SHAPERS
from reinforge.training.experiment import Experiment
from reinforge.training.overrides import overridden
from reinforge.training.plan.planning import make_plan

logger = logging.getLogger("reinforge")


def _task_of(experiment: Experiment, auto: Auto) -> Task:
    """Returns what `auto` needs to know of the task. It makes an env of its own, to see the spaces."""
    trial = experiment.changed(algorithm=auto.for_trial)
    computes_rewards = []

    def observer(env: Any) -> Any:
        computes_rewards.append(getattr(env, "has_wrapper_attr", partial(hasattr, env))("compute_reward"))
        return env

    source = replace(trial.source(training=True), observer=observer)
    with GlobalRandomness(1), closing(source.open(1, trial.seed)) as env:
        plan = make_plan(trial, env.info)
    num_envs = experiment.num_envs
    if env.info.sets_num_envs:
        num_envs = env.num_envs * max(experiment.runners, 1)
    groups = [plan.policies[name].spec.agent for name in plan.algorithms]
    own = plan.policy_map.settings[next(iter(plan.algorithms))]
    network = own.network or experiment.network
    if own.connectors is None:
        connectors = experiment.connectors
    else:
        connectors = own.connectors
    # Other connectors may remember goals or rewards, which hindsight replay changes.
    can_relabel = any(computes_rewards) and {part.name for part in connectors} <= {"normalize", *REWARD_SHAPERS}
    return Task(groups, network, len(env.agents) == 1, experiment.steps, can_relabel, num_envs)


def with_algorithm_chosen(experiment: Experiment) -> tuple[Experiment, dict[str, Any] | None]:
    """Returns the experiment with an algorithm in place of `auto`, and a record of what was chosen and why."""
    auto = experiment.algorithm
    if not isinstance(auto, Auto):
        return experiment, None
    changes: dict[str, Any] = {}
    if experiment.network.language_model:
        choice = language.recommended(auto)
    else:
        task = _task_of(experiment, auto)
        choice = auto.choose(task)
        if choice.num_envs and not task.num_envs:
            changes["num_envs"] = max(choice.num_envs, experiment.hosts)
    if choice.network and not any(entry.network for entry in experiment.entries.values()):
        changes["network"] = choice.network
    chosen = overridden(experiment, changes | {"algorithm": choice.algorithm})
    own = choice.algorithm.model_dump(mode="json", exclude_unset=True, exclude=auto.model_fields_set)
    settings = {"algorithm": {"name": name_of("algorithm", type(choice.algorithm)), **own}} | changes
    reason = f"`algorithm: auto` chose {choice.algorithm.label}, as {choice.reason}."
    words = " ".join(f"{name}={value}" for name, value in dotted(settings).items())
    logger.info(f"{reason} It set {words}")
    return chosen, {"reason": reason, "settings": settings}
