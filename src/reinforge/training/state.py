"""Gathers the state of the training loop into the sections of a checkpoint, and puts it back on resuming."""

import math
from collections.abc import Mapping
from typing import Any

from reinforge.core.errors import CheckpointError, SettingsError
from reinforge.storage.checkpoint import REPLAY
from reinforge.storage.policies import policies_section, restore_policies
from reinforge.storage.yaml_form import yaml_text
from reinforge.training.loop import Loop
from reinforge.training.plan.plan import Plan
from reinforge.training.saved import Saved


def _layout(plan: Plan) -> dict[str, int | str]:
    """State is saved for each env and each process, so a resumed run must have the same numbers of them."""
    experiment = plan.experiment
    return {
        "envs": plan.env.num_envs,
        "workers": experiment.workers,
        "runners": experiment.runners,
        "learners": experiment.learners,
    }


def _tasks_per_iteration(plan: Plan) -> int:
    """Returns how many tasks, such as prompts, envs that play in rounds draw in one iteration."""
    (algorithm,) = plan.algorithms.values()
    return plan.env.num_envs // algorithm.envs_per_group * algorithm.rollout_length


def playable_sections(loop: Loop, plan: Plan) -> dict[str, Any]:
    """The sections that are enough to evaluate and deploy the policies."""
    sections = {"policies": policies_section(loop.stages.policies, plan.algorithms)}
    if loop.pool:
        sections["pool"] = loop.pool.state_dict()
    return sections


def all_sections(loop: Loop, plan: Plan, episodes: bool, trainer_state: Mapping[str, Any]) -> dict[str, Any]:
    """The sections that resuming needs. Without `episodes`, the episodes in progress will start anew."""
    training = {
        "total": loop.total_steps,
        "layout": _layout(plan),
        "data_checksums": plan.data_checksums,
        "processes": loop.stages.processes,
        "version": loop.version,
        "env_attributes": yaml_text(loop.env_attributes),
        "collector": loop.stages.collector.state_dict(episodes),
        "learners": loop.stages.updater.states(),
        "restarts": loop.restarts.total,
        "stats": loop.stats.state_dict(),
        **trainer_state,
    }
    if plan.asked.constraints:
        training["multipliers"] = loop.multipliers.state_dict()
    if plan.env.plays_in_rounds:
        training["rounds"] = {"skipped": loop.skipped, "tasks": _tasks_per_iteration(plan)}
    sections = playable_sections(loop, plan) | {"training": training}
    replays = loop.stages.updater.replays()
    if any(replays):
        sections[REPLAY] = {"learners": replays}
    return sections


def restore(loop: Loop, plan: Plan, saved: Saved) -> None:
    """Gives the loop and its stages as much of a checkpoint's state as `saved.keep` says."""
    state = saved.training
    keep = saved.keep
    loop.steps = saved.checkpoint.steps
    if loop.total_steps < min(loop.steps, state["total"]):
        raise SettingsError(f"steps: is the run's new total, but {loop.steps:,} steps are done already")
    if keep.settings:
        for name, now in _layout(plan).items():
            before = state["layout"][name]
            if before != now:
                raise CheckpointError(f"the run had {before} {name}, and now has {now}. Fork it instead.")
        plan.refuse_other_data(state["data_checksums"])
        if list(state.get("multipliers", ())) != list(plan.asked.constraints):
            raise CheckpointError("the limits of `constraints` may change, but not their names. Train with init_from.")
    policies = loop.stages.policies
    if not keep.settings:
        # A fork may bring frozen policies of its own.
        policies = {name: own for name, own in policies.items() if name in plan.algorithms or name in saved.policies}
    restore_policies(policies, saved.policies)
    loop.version = state["version"]
    if "rounds" in state:
        played = loop.version + state["rounds"]["skipped"]
        if plan.env.tasks:
            # The pass over the tasks goes on where it was, however many each iteration now draws.
            played = math.ceil(played * state["rounds"]["tasks"] / _tasks_per_iteration(plan))
        loop.skipped = played - loop.version
    loop.restarts.resume(state["restarts"])
    if saved.attributes:
        loop.set_env(saved.attributes)
    replays = []
    if keep.replay:
        replay = saved.checkpoint.read_replay()
        if replay:
            replays = replay["learners"]
    loop.stages.updater.restore(state["learners"], replays, keep)
    if keep.episodes:
        loop.stages.collector.load_state_dict(state["collector"])
    loop.stats.load_state_dict(state["stats"], keep)
    if plan.asked.constraints:
        loop.multipliers.load_state_dict(state["multipliers"])
    if loop.pool and saved.pool:
        loop.pool.load_state_dict(saved.pool)
