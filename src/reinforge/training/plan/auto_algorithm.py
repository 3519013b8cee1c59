"""Looks at the env for `algorithm: auto`, and puts the choice into the experiment."""

import logging
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from reinforge.algorithms import Algorithm
from reinforge.algorithms.auto import Auto, Choice
from reinforge.algorithms.task_defaults import Task
from reinforge.core.errors import SettingsError
from reinforge.core.global_randomness import GlobalRandomness
from reinforge.core.registry import name_of
from reinforge.envs import EnvInfo
from reinforge.language import planning as language
from reinforge.policy.connectors import REWARD_SHAPERS
from reinforge.training.experiment import Experiment
from reinforge.training.overrides import overridden
from reinforge.training.plan.planning import for_whole_run, make_plan
from reinforge.training.plan.warm_start import with_inherited_model

logger = logging.getLogger("reinforge")


def _look_at_env(experiment: Experiment) -> tuple[EnvInfo, bool]:
    """Makes one env. Returns its description, and whether it has the method `compute_reward`."""
    computes_rewards = []

    def observer(env: Any) -> Any:
        computes_rewards.append(getattr(env, "has_wrapper_attr", partial(hasattr, env))("compute_reward"))
        return env

    source = replace(experiment.source(training=True), observer=observer)
    with closing(source.open(1, experiment.seed)) as env:
        return env.info, any(computes_rewards)


def _can_train(algorithm: Algorithm, experiment: Experiment, env: EnvInfo) -> bool:
    """Returns whether the algorithm takes the experiment's network, and the policy that it starts from."""
    try:
        changed = experiment.changed(algorithm=algorithm)
        make_plan(changed, for_whole_run(changed, env))
    except SettingsError:
        return False
    return True


def _choose(experiment: Experiment, auto: Auto) -> Choice:
    """Returns the first candidate that can train the experiment, or else PPO."""
    trial = experiment.changed(algorithm=auto.for_trial)
    env, computes_rewards = _look_at_env(trial)
    # PPO cannot start from every policy that a candidate can, such as DQN's.
    plan = make_plan(trial.changed(init_from=None), env)
    specs = [plan.policies[name].spec for name in plan.algorithms]
    task = Task([(spec.agent, spec.network) for spec in specs], env.num_envs, experiment.steps)
    has_one_agent = len(env.agents) == 1
    # Other connectors may remember goals or rewards, which hindsight replay changes.
    connectors = {part.name for spec in specs for part in spec.connectors}
    can_relabel = computes_rewards and connectors <= {"normalize", *REWARD_SHAPERS}
    ppo = auto.on_policy(task, has_one_agent)
    candidates = list(auto.off_policy(task, has_one_agent, can_relabel))
    if experiment.init_from:
        candidates += [ppo, *auto.for_policies_without_density()]
    # If none fits, PPO's error says why.
    return next((choice for choice in candidates if _can_train(choice.algorithm, experiment, env)), ppo)


def with_algorithm_chosen(experiment: Experiment) -> tuple[Experiment, dict[str, Any] | None]:
    """Returns the experiment with an algorithm in place of `auto`, and a record of what was chosen and why.

    The choice depends on a language model that comes from `init_from`, so that is filled in too.
    """
    experiment = with_inherited_model(experiment)
    auto = experiment.algorithm
    if not isinstance(auto, Auto):
        return experiment, None
    if experiment.network.language_model:
        choice = language.recommended(auto)
    else:
        with GlobalRandomness(1):
            choice = _choose(experiment, auto)
    own = choice.algorithm.model_dump(mode="json", exclude_unset=True, exclude=auto.model_fields_set)
    settings = {"algorithm": {"name": name_of("algorithm", type(choice.algorithm)), **own}}
    reason = f"`algorithm: auto` chose {choice.algorithm.label}, as {choice.reason}."
    logger.info(reason)
    return overridden(experiment, {"algorithm": choice.algorithm}), {"reason": reason, "settings": settings}
