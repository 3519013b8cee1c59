"""Looks at the env for `algorithm: auto`, and puts the choice into the experiment."""

import logging
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from reinforge.algorithms.auto import Auto, Task
from reinforge.core.global_randomness import GlobalRandomness
from reinforge.core.parts import name_of
from reinforge.core.settings import dotted
from reinforge.policy.connectors import REWARD_SHAPERS
from reinforge.training.experiment import Experiment
from reinforge.training.overrides import overridden
from reinforge.training.plan.plan import resolve

logger = logging.getLogger("reinforge")


def _task_of(experiment: Experiment, auto: Auto) -> Task:
    """Makes an env of its own, to see its spaces."""
    trial, computes_rewards = experiment.model_copy(update={"algorithm": auto.for_trial, "engine": "eager"}), []

    def observer(env: Any) -> Any:
        computes_rewards.append(getattr(env, "has_wrapper_attr", partial(hasattr, env))("compute_reward"))
        return env

    source = replace(trial.source(training=True), observer=observer)
    with GlobalRandomness(1), closing(source.open(1, trial.seed)) as env:
        resolved, policies = resolve(trial, env, env.num_envs)
    num_envs = env.num_envs * max(experiment.runners, 1) if env.sets_num_envs else experiment.num_envs
    groups = [policies[name].spec.agent for name in resolved.algorithms]
    own = resolved.policy_map.settings[next(iter(resolved.algorithms))]
    network = own.network or experiment.network
    connectors = experiment.connectors if own.connectors is None else own.connectors
    # Other connectors may remember goals or rewards, which hindsight replay changes.
    can_relabel = any(computes_rewards) and {it.name for it in connectors} <= {"normalize", *REWARD_SHAPERS}
    return Task(groups, network, len(env.agents) == 1, experiment.steps, can_relabel, num_envs)


def with_algorithm_chosen(experiment: Experiment) -> tuple[Experiment, dict[str, Any] | None]:
    """Returns the experiment with an algorithm in place of `auto`, and a record of what was chosen and why."""
    if not isinstance(auto := experiment.algorithm, Auto):
        return experiment, None
    changes: dict[str, Any] = {}
    if experiment.network.language_model:
        choice = auto.for_text
    else:
        task = _task_of(experiment, auto)
        choice = auto.choose(task)
        if choice.num_envs and not task.num_envs:
            changes["num_envs"] = max(choice.num_envs, experiment.hosts)
    if choice.network and not any(it.network for it in experiment.entries.values()):
        changes["network"] = choice.network
    chosen = overridden(experiment, changes | {"algorithm": choice.algorithm})
    own = choice.algorithm.model_dump(mode="json", exclude_unset=True, exclude=auto.model_fields_set)
    settings = {"algorithm": {"name": name_of("algorithm", type(choice.algorithm)), **own}} | changes
    reason = f"`algorithm: auto` chose {choice.algorithm.label}, as {choice.reason}."
    logger.info(f"{reason} It set {' '.join(f'{name}={it}' for name, it in dotted(settings).items())}")
    return chosen, {"reason": reason, "settings": settings}
