"""The entry point for estimating a run's return from logs."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from reinforge.core.errors import DatasetError, SettingsError
from reinforge.core.settings import under
from reinforge.data.datasets.copies import has_copies, without_copies
from reinforge.data.datasets.disk import Dataset
from reinforge.data.datasets.holding_out import held_out, seen_earlier, unseen_in
from reinforge.data.datasets.settings import DatasetSettings
from reinforge.policy import NetworkPolicy
from reinforge.policy.policy import refuse_bad_explore
from reinforge.spaces.learned_from import LearnedFrom
from reinforge.spaces.leaves import Array
from reinforge.storage.folder import RunFolder
from reinforge.storage.loading import load
from reinforge.training.dataset import in_units_of, read_dataset
from reinforge.training.estimation.estimate import Estimate, estimate_return

logger = logging.getLogger("reinforge")


def _run_config(path: Path) -> dict[str, Any]:
    """Returns the settings of the run, which a checkpoint that was moved out of its folder lacks."""
    folder = RunFolder.holding(path)
    if folder.config.exists():
        return folder.read_experiment()
    return {}


def _config_with_dataset(config: dict[str, Any]) -> dict[str, Any]:
    """Follows `init_from` to the run that had a dataset, for a policy that does not identify its data."""
    seen = set()
    while not config.get("dataset") and config.get("init_from") and config["init_from"]["path"] not in seen:
        seen.add(config["init_from"]["path"])
        config = _run_config(Path(config["init_from"]["path"]))
    return config


def _dataset_settings(path: Path, own: dict[str, Any], dataset: Any) -> DatasetSettings:
    if isinstance(dataset, Mapping | None):
        given = dict(dataset or {})
    else:
        given = {"path": dataset}
    if "path" not in given and not own:
        raise SettingsError(f"dataset: {path} did not learn from one, so name the logs")
    with under("dataset"):
        files = [DatasetSettings(path=group["path"]) for group in (own, given) if "path" in group]
        is_same_kind = len({(settings.is_table, settings.is_log) for settings in files}) == 1
        if is_same_kind:
            given = own | given
        return DatasetSettings(**given)


def _unseen_rows(
    logs: Dataset, settings: DatasetSettings, learned_from: LearnedFrom | None, config: dict[str, Any]
) -> Array | None:
    """Returns the rows that the policy has not learned from, with one of any copies. None stands for all rows."""
    own = config.get("dataset") or {}
    own_paths = [Path(path).resolve() for path in own.get("path", ())]
    paths = [Path(path).resolve() for path in settings.path]
    is_unseen = None
    if learned_from is None and paths == own_paths:
        # A policy that does not identify its data has held out episodes as its run's config says.
        if own.get("seed") is None:
            seed = config["seed"]
        else:
            seed = own["seed"]
        is_unseen = held_out(logs, LearnedFrom(seed=seed, validation=own["validation"]))
    elif learned_from:
        is_unseen = unseen_in(logs, settings, learned_from)
    if is_unseen is None:
        for path in paths:
            if path in own_paths:
                raise DatasetError(
                    f"the policy learned from {path}, but the data now differs, so it is not known which episodes it "
                    "has seen. Put the episodes that it has not learned from in a file of another name."
                )
        is_unseen = np.ones(len(logs.table), np.bool_)
    if learned_from:
        is_unseen &= ~seen_earlier(logs, settings, learned_from)
    if not settings.is_log and has_copies(logs):
        # Copies are no further evidence, and would make the interval too narrow.
        is_unseen = without_copies(logs, is_unseen)
    if is_unseen.all():
        return None
    episodes = len(np.unique(logs.table["stream"][is_unseen]))
    if episodes < 2:
        raise SettingsError(
            f"dataset: an estimate needs two episodes that the policy has not learned from, and this has {episodes}. "
            "Name other logs, or train with a larger dataset.validation."
        )
    logger.info(f"The estimate uses the {episodes:,} episodes that the policy has not learned from.")
    return np.flatnonzero(is_unseen)


def estimate(
    path: str | Path,
    dataset: Any = None,
    *,
    gamma: float = 1.0,
    explore: bool = False,
    name: str | None = None,
    checkpoint: str | int | None = None,
    seed: int = 0,
) -> Estimate:
    """Estimates the return that a run's policy would earn, from the logs of another policy.

    `dataset` is a path, a data frame or a group of dataset settings. Without a `path`, it changes the settings of the
    run's own dataset. Another table has the column names of that one, unless you give others. Episodes that the policy
    has learned from are left out.

    The policy acts greedily unless `explore` is set. `name` chooses among several policies.
    """
    refuse_bad_explore(explore)
    if isinstance(gamma, bool) or not isinstance(gamma, int | float) or not 0 < gamma <= 1:
        raise SettingsError(f"gamma: should be above 0 and at most 1, but is {gamma!r}")
    if isinstance(seed, bool) or not isinstance(seed, int) or seed < 0:
        raise SettingsError(f"seed: should be a whole number from 0 up, but is {seed!r}")
    policy = load(path, name, checkpoint=checkpoint, trust_code=True)
    if not isinstance(policy, NetworkPolicy):
        raise SettingsError("estimate: a dataset cannot hold actions that are text")
    config = _run_config(Path(path))
    settings = _dataset_settings(Path(path), config.get("dataset") or {}, dataset)
    if settings.reward is None:
        raise SettingsError("dataset.reward: an estimate needs rewards")
    warnings: list[str] = []

    def tell(level: int, remark: str) -> None:
        if level >= logging.WARNING:
            warnings.append(remark)

    agent = policy.spec.agent
    logs = read_dataset(settings.changed(action_space=None), agent, agent, tell)
    if agent.learned_from is None:
        config = _config_with_dataset(config)
    unseen = _unseen_rows(logs, settings, agent.learned_from, config)
    found = estimate_return(policy, in_units_of(policy, logs), gamma, explore, seed, unseen, refuses_guesses=True)
    return replace(found, warnings=warnings + found.warnings)
