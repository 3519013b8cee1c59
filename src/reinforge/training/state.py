"""Gathers the state of the training loop into the sections of a checkpoint, and puts it back on resuming."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from reinforge.core.errors import CheckpointError, SettingsError
from reinforge.storage.checkpoint import REPLAY, Checkpoint
from reinforge.storage.files import parse_yaml, yaml_text
from reinforge.storage.policies import policies_section, restore_policies
from reinforge.training.loop import Loop
from reinforge.training.plan.plan import Plan


class Saved(NamedTuple):
    """The sections of the checkpoint that a run resumes from."""

    checkpoint: Checkpoint
    policies: dict[str, Any]
    training: dict[str, Any]
    pool: dict[str, Any] | None

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> Self:
        if not checkpoint.has("training"):
            raise CheckpointError(f"{checkpoint.path} holds only the policy. Start from it with init_from.")
        pool = checkpoint.read("pool") if checkpoint.has("pool") else None
        return cls(checkpoint, checkpoint.read("policies"), checkpoint.read("training"), pool)

    @property
    def attributes(self) -> Any:
        """The attributes that `set_env` had set on the envs."""
        return parse_yaml(self.training["env_attributes"], "the checkpoint") or {}

    @property
    def processes(self) -> int | None:
        """The number of processes that `workers: auto` had chosen, or None if it is to choose again."""
        processes: int | None = self.training.get("processes", 0)
        return processes


def _layout(resolved: Plan) -> dict[str, int | str]:
    """State is saved for each env and each process, so a resumed run must have the same numbers of them."""
    experiment = resolved.experiment
    return {
        "envs": resolved.num_envs,
        "workers": experiment.workers,
        "runners": experiment.runners,
        "learners": experiment.learners,
    }


def playable_sections(loop: Loop, resolved: Plan) -> dict[str, Any]:
    """The sections that are enough to evaluate and deploy the policies."""
    sections = {"policies": policies_section(loop.stages.policies, resolved.algorithms)}
    return sections | ({"pool": loop.pool.state_dict()} if loop.pool else {})


def all_sections(loop: Loop, resolved: Plan, episodes: bool, trainer_state: Mapping[str, Any]) -> dict[str, Any]:
    """The sections that resuming needs. Without `episodes`, the episodes in progress will start anew."""
    training = {
        "total": loop.total_steps,
        "layout": _layout(resolved),
        "prompts": resolved.prompt_checksums,
        "processes": loop.stages.processes,
        "version": loop.version,
        "env_attributes": yaml_text(loop.env_attributes),
        "collector": loop.stages.collector.state_dict(episodes),
        "updater": loop.stages.updater.state_dict(),
        "restarts": loop.restarts.total,
        "tally": loop.stats.state_dict(),
        **trainer_state,
    }
    replay = loop.stages.updater.replay_state()
    return playable_sections(loop, resolved) | {"training": training} | ({REPLAY: replay} if replay else {})


def restore(loop: Loop, resolved: Plan, saved: Saved, replay: Mapping[str, Any]) -> None:
    """A fork has None in place of the state that does not fit it."""
    state, loop.steps = saved.training, saved.checkpoint.steps
    if loop.total_steps < min(loop.steps, state["total"]):
        raise SettingsError(f"steps: is the run's new total, but {loop.steps:,} steps are done already")
    for name, now in _layout(resolved).items():
        if state["layout"] and state["layout"][name] != now:
            raise CheckpointError(f"the run had {state['layout'][name]} {name}, and now has {now}. Fork it instead.")
    if state["layout"]:
        resolved.refuse_other_prompts(state.get("prompts", {}))
    restore_policies(loop.stages.policies, saved.policies)
    loop.version = state["version"]
    loop.restarts.resume(state["restarts"])
    if saved.attributes:
        loop.set_env(saved.attributes)
    loop.stages.updater.load_state_dict(state["updater"], replay)
    if state["collector"] is not None:
        loop.stages.collector.load_state_dict(state["collector"])
    loop.stats.load_state_dict(state["tally"])
    if loop.pool and saved.pool:
        loop.pool.load_state_dict(saved.pool)
