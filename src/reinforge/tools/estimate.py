"""The entry point for estimating a run's return from logs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from reinforge.core.errors import SettingsError
from reinforge.core.settings import under
from reinforge.data.datasets.settings import DatasetSettings
from reinforge.storage.folder import RunFolder
from reinforge.storage.loading import load
from reinforge.training.estimation.estimate import Estimate, estimate_return
from reinforge.training.stages.dataset import prepare, read_dataset


def _dataset_settings(path: Path, dataset: Any) -> DatasetSettings:
    given = dict(dataset or {}) if isinstance(dataset, Mapping | None) else {"path": dataset}
    own = {} if (path / "checkpoint.json").exists() else RunFolder.open(path).read_config().get("dataset") or {}
    if "path" not in given and not own:
        raise SettingsError(f"dataset: {path} did not learn from one, so name the logs")
    with under("dataset"):
        inherits = "path" not in given or (
            own and all(DatasetSettings(path=it["path"]).is_table for it in (own, given))
        )
        return DatasetSettings(**own | given if inherits else given)


def estimate(
    path: str | Path,
    dataset: str | Path | Sequence[str | Path] | Mapping[str, Any] | None = None,
    *,
    gamma: float = 1.0,
    explore: bool = False,
    name: str | None = None,
    checkpoint: str | int = "latest",
    seed: int = 0,
) -> Estimate:
    """Estimates the return that a run's policy would earn, from the logs of another policy.

    `dataset` is a path or a group of dataset settings. Without a `path`, it changes the settings of the run's own
    dataset. Another table has the column names of that one, unless you give others.

    The policy acts greedily unless `explore` is set. `name` chooses among several policies.
    """
    if isinstance(gamma, bool) or not isinstance(gamma, int | float) or not 0 < gamma <= 1:
        raise SettingsError(f"gamma: should be above 0 and at most 1, but is {gamma!r}")
    if isinstance(seed, bool) or not isinstance(seed, int) or seed < 0:
        raise SettingsError(f"seed: should be a whole number from 0 up, but is {seed!r}")
    policy = load(path, name, checkpoint=checkpoint, trust_code=True)
    if policy.spec.network.language_model:
        raise SettingsError("estimate: a dataset cannot hold actions that are text")
    settings = _dataset_settings(Path(path), dataset)
    if settings.reward is None:
        raise SettingsError("dataset.reward: an estimate needs rewards")
    agent = policy.spec.agent
    logs = read_dataset(settings.model_copy(update={"action_space": None}), agent, agent)
    return estimate_return(policy, prepare(logs, policy, 0, seed).table, gamma, explore, seed)
