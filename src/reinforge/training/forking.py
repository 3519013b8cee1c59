"""Decides which of a checkpoint's state a fork keeps, given the settings that it changes."""

import logging
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from reinforge.core.arguments import is_data, map_leaves
from reinforge.core.errors import CheckpointError, SettingsError
from reinforge.core.keep import Keep
from reinforge.core.settings import dotted, suggestion
from reinforge.language.planning import FREE_IN_FORKS
from reinforge.multiagent.contestant import Contestant
from reinforge.multiagent.policy_map import policy_name
from reinforge.storage.checkpoint import REPLAY
from reinforge.storage.folder import RunFolder
from reinforge.training.experiment import Experiment
from reinforge.training.overrides import overridden, stored_experiment
from reinforge.training.plan.teaching import lessons_of
from reinforge.training.saved import Saved
from reinforge.training.starts import Start

logger = logging.getLogger("reinforge")

_RESETS = "optimizers", "replay"
_ENVS = "env env_args wrappers seed num_envs workers cluster.runners self_play policies teacher algorithm.exploration"
"""The episodes in progress are saved for the envs, processes and players that these settings describe."""
_SCORED = "env env_args wrappers policies dataset evaluation baseline constraints"
_LEARNED = "network connectors init_from algorithm.name algorithm.normalize_observations"
_FREE = ("network.window", *FREE_IN_FORKS)


def forked_experiment(old: Experiment, changes: Mapping[str, Any]) -> Experiment:
    """Returns the fork's settings. A new seed leaves the dataset's split as it was."""
    new = overridden(old, changes)
    if new.dataset and new.dataset.seed is None and new.seed != old.seed:
        # Otherwise it would hold out episodes that its parent has learned from.
        return overridden(new, {"dataset": {"seed": old.seed}})
    return new


def changed_settings(old: Experiment, new: Experiment) -> dict[str, Any]:
    """Returns the new value of each setting that differs, by its dotted name."""
    before = dotted(old.model_dump(mode="json", exclude={"run_dir"}))
    after = dotted(new.model_dump(mode="json", exclude={"run_dir"}))
    return {name: after.get(name) for name in before | after if before.get(name) != after.get(name)}


def _among(changed: Collection[str], groups: str) -> list[str]:
    """Returns the changed settings that lie in one of these groups, be it the experiment's or a policy's own."""
    pattern = rf"(policies\.[^.]+\.)?({'|'.join(map(re.escape, groups.split()))})(\.|$)"
    return [name for name in changed if re.match(pattern, name)]


def refuse_unforkable(old: Experiment, new: Experiment) -> None:
    """Raises if a setting changes on which the run's learned state depends."""
    settled = [f"algorithm.{name}" for algorithm in old.algorithms for name in algorithm.settled_by_training]
    changed = changed_settings(old, new)
    if list(old.constraints) != list(new.constraints):
        raise SettingsError("constraints: a fork may change the limits, but not their names. Train with init_from.")
    if (old.teacher is None) != (new.teacher is None):
        raise SettingsError("teacher: a fork cannot add or remove one. To keep only the policy, train with init_from.")
    for name in _among(changed, " ".join([_LEARNED, *settled])):
        if not any(f"{free}." in f"{name}." for free in _FREE):
            way = "train with init_from"
            if old.network.language_model and name.startswith("network."):
                way = "export it and train from that folder"
            raise SettingsError(
                f"{name}: a fork keeps what the run has learned, so this cannot change. To keep only the policy, {way}."
            )


def _refuse_idle_teacher(old: Experiment, new: Experiment, done: int) -> None:
    """Raises if a fork's new teacher would never be asked."""
    lessons = lessons_of(new)
    if lessons is None or done < lessons.end:
        return
    try:
        Contestant.of(old.teacher, "the teacher")
    except (SettingsError, CheckpointError):
        # A fork must have a teacher, so one that is not found any more can only be handed over again.
        return
    raise SettingsError(
        f"teacher: would have no effect, as teaching ends at step {lessons.end:,} and the parent has done {done:,}. "
        "Leave it out, raise imitation.steps beyond that, or train with init_from."
    )


def _same_data(first: Any, second: Any) -> bool:
    return bool(map_leaves(_checksum_if_data, first) == map_leaves(_checksum_if_data, second))


def _checksum_if_data(value: Any) -> Any:
    if not is_data(value):
        return value
    import joblib

    return joblib.hash(value.numpy(force=True) if hasattr(value, "detach") else value)


def _optimizers(experiment: Experiment) -> list[tuple[str, bool, bool]]:
    """Returns what decides the form of each optimiser's state."""
    parts = [algorithm.optimizer for algorithm in experiment.algorithms]
    return [(part.name, bool(part.settings.get("momentum")), bool(part.settings.get("centered"))) for part in parts]


def _frozen(experiment: Experiment) -> set[tuple[str, Path]]:
    """Returns the name of each frozen policy, with the run that it comes from."""
    return {(policy_name(key), entry.frozen) for key, entry in experiment.entries.items() if entry.frozen}


class Fork(Start):
    """The start of a new run from a checkpoint of its parent."""

    def __init__(
        self, parent: RunFolder, checkpoint: str | int, reset: Collection[str], changes: Mapping[str, Any]
    ) -> None:
        self._parent = parent
        self._saved = parent.reading(lambda: Saved.read(parent.checkpoint(checkpoint)))
        self._old = stored_experiment(parent)
        self._reset = [reset] if isinstance(reset, str) else reset
        self.experiment = forked_experiment(self._old, changes)
        RunFolder.refuse_existing(self.experiment.run_dir)
        for name in self._reset:
            if name not in _RESETS:
                raise SettingsError(f"reset: a fork cannot reset '{name}'. {suggestion(name, _RESETS)}")
        done = self._saved.checkpoint.steps
        if self.experiment.steps <= done:
            raise SettingsError(f"steps: counts the {done:,} steps that the parent has done, so give a larger total")
        refuse_unforkable(self._old, self.experiment)
        self._changed = changed_settings(self._old, self.experiment)
        if _among(self._changed, "teacher"):
            _refuse_idle_teacher(self._old, self.experiment, done)
        # An array among an env's arguments may have changed, although its type and shape are the same.
        before = self._old.as_config()
        after = self.experiment.as_config()
        self._with_other_data = [name for name in ("env_args", "wrappers") if not _same_data(before[name], after[name])]

    def _changes(self, groups: str) -> list[str]:
        """Returns the settings in these groups that the fork changes."""
        return _among([*self._changed, *self._with_other_data], groups)

    def _keeps_optimizers(self) -> bool:
        if "optimizers" in self._reset or _optimizers(self._old) != _optimizers(self.experiment):
            logger.info("The optimisers start anew.")
            return False
        return True

    def _keeps_episodes(self) -> bool:
        causes = self._changes(_ENVS)
        if causes:
            logger.info(f"The episodes in progress start anew, as {causes[0]} changes.")
        return not causes

    def _keeps_replay(self) -> bool:
        # Steps that were taken in another task would teach that task's rewards and dynamics.
        opponents = [name for name in self._changes("policies") if name.endswith((".frozen", ".random", ".script"))]
        causes = self._changes("env env_args wrappers") + opponents
        if causes and self._saved.checkpoint.has(REPLAY):
            logger.info(f"The replay buffer starts empty, as {causes[0]} changes.")
        return not causes and "replay" not in self._reset

    def read(self, resources: ExitStack) -> Saved:
        saved = self._saved
        keep = Keep(
            settings=False,
            optimizers=self._keeps_optimizers(),
            episodes=self._keeps_episodes(),
            replay=self._keeps_replay(),
            generators=not self._changes("seed"),
            scores=not self._changes(_SCORED),
        )
        # What `set_env` had set must not undo a new argument of the same name.
        attributes = {
            name: value for name, value in saved.attributes.items() if not _among(self._changed, f"env env_args.{name}")
        }
        processes = saved.processes if keep.episodes else None
        # A frozen policy is taken from the checkpoint only while the fork names the same run for it.
        replaced = {name for name, _ in _frozen(self._old) ^ _frozen(self.experiment)}
        policies = {name: stored for name, stored in saved.policies.items() if name not in replaced}
        return saved._replace(policies=policies, keep=keep, attributes=attributes, processes=processes)

    def refusal(self, saved: Saved) -> str:
        return f"cannot fork {saved.checkpoint.path} with these settings"

    def settle(self, folder: RunFolder, sections: Callable[[], dict[str, Any]]) -> None:
        """Saves a first checkpoint. That comes before the config, since a run without one would resume from step 0."""
        steps = self._saved.checkpoint.steps
        path = str(self._parent.path.resolve())
        folder.inherit(
            self._parent, {"path": path, "steps": steps, "changes": self._changed, "reset": sorted(self._reset)}
        )
        folder.save(steps, sections(), self.experiment.keep_checkpoints)
