"""Decides which of a checkpoint's state a fork keeps, given the settings that it changes."""

import logging
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import joblib
import numpy as np

from reinforge.core.arguments import is_data, map_leaves
from reinforge.core.errors import SettingsError
from reinforge.core.parts import Part
from reinforge.core.settings import dotted, suggestion
from reinforge.envs.external import EXTERNAL
from reinforge.learner.learner import SHARED_STATE
from reinforge.storage.checkpoint import REPLAY
from reinforge.storage.files import yaml_text
from reinforge.storage.folder import RunFolder
from reinforge.training.experiment import Experiment
from reinforge.training.overrides import overridden
from reinforge.training.state import Saved

logger = logging.getLogger("reinforge")

_RESETS = "optimizers", "replay"
_ENVS = "env env_args wrappers seed num_envs workers cluster.runners self_play policies algorithm.exploration"
"""The episodes in progress are saved for the envs, processes and players that these settings describe."""
_SCORED = "env env_args wrappers policies dataset evaluation"
_LEARNED = "network connectors init_from algorithm.name algorithm.normalize_observations"
_FREE = (
    "network.window",
    *(f"language_model.{it}" for it in ("max_new_tokens", "max_context", "temperature", "system_prompt")),
)


def forked_experiment(old: Experiment, changes: Mapping[str, Any]) -> Experiment:
    # An external run's arguments describe the server, and mean nothing to an env.
    cleared: dict[str, Any] = {"env_args": {}} if old.env == EXTERNAL != changes.get("env", EXTERNAL) else {}
    new = overridden(old, cleared | dict(changes))
    if new.dataset and new.dataset.seed is None and new.seed != old.seed:
        # Otherwise it would hold out episodes that its parent has learned from.
        return overridden(new, {"dataset": {"seed": old.seed}})
    return new


def changed_settings(old: Experiment, new: Experiment) -> dict[str, Any]:
    """Returns the new value of each setting that differs, by its dotted name."""
    before, after = (dotted(it.model_dump(mode="json", exclude={"run_dir"})) for it in (old, new))
    return {name: after.get(name) for name in before | after if before.get(name) != after.get(name)}


def _among(changed: Collection[str], groups: str) -> list[str]:
    """Returns the changed settings that lie in one of these groups, be it the experiment's or a policy's own."""
    pattern = rf"(policies\.[^.]+\.)?({'|'.join(map(re.escape, groups.split()))})(\.|$)"
    return [name for name in changed if re.match(pattern, name)]


def refuse_unforkable(old: Experiment, new: Experiment) -> None:
    settled = [f"algorithm.{name}" for it in old.algorithms for name in it.settled_by_training]
    changed = changed_settings(old, new)
    for name in _among(changed, " ".join([_LEARNED, *settled])):
        if not name.endswith(_FREE):
            way = "export it and train from that folder" if old.network.language_model else "train with init_from"
            raise SettingsError(
                f"{name}: a fork keeps what the run has learned, so this cannot change. To keep only the policy, {way}."
            )


def _same_data(first: Any, second: Any) -> bool:
    return bool(map_leaves(_checksum_if_data, first) == map_leaves(_checksum_if_data, second))


def _checksum_if_data(value: Any) -> Any:
    if not is_data(value):
        return value
    return joblib.hash(value.numpy(force=True) if hasattr(value, "detach") else value)


def _optimizers(experiment: Experiment) -> list[tuple[str, bool, bool]]:
    """Returns what decides the form of each optimiser's state."""
    parts = [it.optimizer for it in experiment.algorithms if isinstance(it.optimizer, Part)]
    return [(it.name, bool(it.settings.get("momentum")), bool(it.settings.get("centered"))) for it in parts]


def _of_each_learner(state: Mapping[str, Any], learners: int) -> list[dict[str, Any]]:
    return list(state.get("learners", [{}] * learners)) if learners else [dict(state)]


def _of_all_learners(states: list[dict[str, Any]], learners: int) -> dict[str, Any]:
    return {"learners": states} if learners else states[0]


@dataclass(frozen=True)
class Fork:
    """The start of a new run from a checkpoint of its parent."""

    parent: RunFolder
    saved: Saved
    old: Experiment
    new: Experiment
    reset: Collection[str]

    def __post_init__(self) -> None:
        for name in set(self.reset) - set(_RESETS):
            raise SettingsError(f"reset: a fork cannot reset '{name}'. {suggestion(name, _RESETS)}")
        if self.new.steps <= (done := self.saved.checkpoint.steps):
            raise SettingsError(f"steps: counts the {done:,} steps that the parent has done, so give a larger total")
        refuse_unforkable(self.old, self.new)

    @property
    def origin(self) -> dict[str, Any]:
        """The content of parent.yaml."""
        path, steps = str(self.parent.path.resolve()), self.saved.checkpoint.steps
        changes = changed_settings(self.old, self.new)
        return {"path": path, "steps": steps, "changes": changes, "reset": sorted(self.reset)}

    def _changes(self, groups: str) -> list[str]:
        changed = list(changed_settings(self.old, self.new))
        # An array among an env's arguments may have changed, although its type and shape are the same.
        before, after = self.old.as_config(), self.new.as_config()
        changed += [name for name in ("env_args", "wrappers") if not _same_data(before[name], after[name])]
        return _among(changed, groups)

    def _keeps_replay(self) -> bool:
        """Steps that were taken in another task would teach that task's rewards and dynamics."""
        opponents = [name for name in self._changes("policies") if name.endswith((".frozen", ".random", ".script"))]
        causes = self._changes("env env_args wrappers") + opponents
        if causes and self.saved.checkpoint.has(REPLAY):
            logger.info(f"The replay buffer starts empty, as {causes[0]} changes.")
        return not causes and "replay" not in self.reset

    def kept(self) -> Saved:
        """Returns the checkpoint's sections with only the state that fits the new settings."""
        state = self.saved.training | {"layout": None, "updater": self._updater()}
        if causes := self._changes(_ENVS):
            logger.info(f"The episodes in progress start anew, as {causes[0]} changes.")
            recent: dict[str, list[float]] = {"episode_return": [], "episode_length": []}
            state |= {"collector": None, "processes": None, "tally": self.saved.training["tally"] | {"recent": recent}}
        if self._changes(_SCORED):
            # The parent's best score is no measure for another task.
            state["callbacks"] = [own for own in self.saved.training["callbacks"] if own[0] != "NoImprovement"]
        if self._changes("seed"):
            state["randomness"] = None
        # What `set_env` had set must not undo a new argument of the same name.
        attributes = {key: it for key, it in self.saved.attributes.items() if not self._overrides(key)}
        return self.saved._replace(training=state | {"env_attributes": yaml_text(attributes)})

    def _overrides(self, attribute: str) -> bool:
        return bool(_among(changed_settings(self.old, self.new), f"env env_args.{attribute}"))

    def _updater(self) -> dict[str, Any]:
        before, after = self.old.learners, self.new.learners
        states, dropped = _of_each_learner(self.saved.training["updater"], before), set[str]()
        if before != after:
            states = [states[0]] * max(after, 1)
        if before != after or self._changes("seed"):
            dropped |= {"noise", "random"}
        if "optimizers" in self.reset or _optimizers(self.old) != _optimizers(self.new):
            logger.info("The optimisers start anew.")
            dropped.add("optimizers")
        states = [
            {
                name: {key: it for key, it in own.items() if key not in dropped and not (rank and key in SHARED_STATE)}
                for name, own in state.items()
            }
            for rank, state in enumerate(states)
        ]
        for own in (it for state in states for it in state.values() if "holdings" in it):
            own["holdings"] = own["holdings"] | {"is_fork": True}
        return _of_all_learners(states, after)

    def replay(self) -> dict[str, Any]:
        """Returns the replay section. With another number of learners, each gets all buffers and takes its share."""
        before, after = self.old.learners, self.new.learners
        stored = self.saved.checkpoint.read_replay() if self._keeps_replay() else {}
        states = _of_each_learner(stored, before)
        for rank, own in ((rank, it) for rank, state in enumerate(states) for it in state.values()):
            # The pace of updates may have changed, and new trajectories must not continue the old ones.
            own["updates"] = None
            if self._changes(_ENVS):
                own["ring"]["open"] = []
                if "stream" in (columns := own["ring"]["columns"]):
                    # The ids of new trajectories start from 0 again, so the old ones get negative ids.
                    columns["stream"] = -1 - rank - len(states) * np.unique(columns["stream"], return_inverse=True)[1]
        if len(states) != (count := max(after, 1)):
            parts = {name: [it[name]["ring"] for it in states] for name in states[0]}
            states = [
                {name: own | {"rings": parts[name], "shard": [rank, count]} for name, own in states[0].items()}
                for rank in range(count)
            ]
        return _of_all_learners(states, after)
