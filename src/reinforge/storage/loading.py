"""Loads policies from a run folder, without needing its env or its algorithm."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from reinforge.core.errors import CheckpointError
from reinforge.core.settings import suggestion
from reinforge.policy import Network, Policy
from reinforge.storage.checkpoint import Checkpoint
from reinforge.storage.folder import RunFolder
from reinforge.storage.migrations import add_discounts
from reinforge.storage.policies import build_policy

_Read = TypeVar("_Read")

_SNAPSHOT = "snapshot-"


def _read(path: str | Path, checkpoint: str | int | None, read: Callable[[Checkpoint], _Read]) -> _Read:
    """Reads from a checkpoint's folder, or from a checkpoint of a run that may still be training."""
    RunFolder.holding(path).use_script()
    if Checkpoint.is_at(path):
        return read(Checkpoint(Path(path)))
    folder = RunFolder.open(path)
    return folder.reading(lambda: read(folder.checkpoint(checkpoint)))


def refuse_beyond_limits(path: str | Path, checkpoint: str | int | None) -> None:
    """Raises if the default checkpoint is to be deployed, although the run has none within its limits."""
    problem = RunFolder(path).misses_limits
    if problem and checkpoint is None:
        raise CheckpointError(f"{problem} To deploy the last one all the same, name the checkpoint `latest`.")


def _snapshot_in(checkpoint: str | int | None) -> str | None:
    """Returns the steps in a name such as `snapshot-2048`, as text."""
    if isinstance(checkpoint, str) and checkpoint.startswith(_SNAPSHOT):
        return checkpoint.removeprefix(_SNAPSHOT)
    return None


def _with_snapshot(stored: dict[str, Any], found: Checkpoint, steps: str) -> dict[str, Any]:
    """Returns the stored policies with the weights of a self-play snapshot, which has no critic."""
    weights = {str(taken_at): own for taken_at, own in _pool_in(found).items()}
    if steps not in weights:
        known = ", ".join(_SNAPSHOT + own for own in weights) or "none, which takes `self_play`"
        raise CheckpointError(f"the run has no '{_SNAPSHOT}{steps}'. It has {known}.")
    return {name: stored[name] | {"weights": own, "critic": None} for name, own in weights[steps].items()}


def _read_policies(path: str | Path, checkpoint: str | int | None) -> tuple[Path, dict[str, Any]]:
    """Returns the checkpoint's folder and its section `policies`."""
    snapshot = _snapshot_in(checkpoint)

    def read(found: Checkpoint) -> tuple[Path, dict[str, Any]]:
        stored = found.read("policies")
        add_discounts(stored, RunFolder.holding(path).read_config)
        if snapshot is not None:
            stored = _with_snapshot(stored, found, snapshot)
        return found.path.resolve(), stored

    return _read(path, checkpoint if snapshot is None else "latest", read)


def load(
    path: str | Path, name: str | None = None, *, checkpoint: str | int | None = None, trust_code: bool = False
) -> Policy:
    """Loads a policy from a run folder, or from one checkpoint's folder.

    `name` chooses among several policies. `checkpoint` is `latest`, `best`, a number of steps, or for one of
    self-play's snapshots `snapshot-STEPS`. By default it is the latest, or in a run with `constraints` the best. Code
    that the checkpoint names by its import path is imported only if `trust_code` is true.
    """
    problem = RunFolder(path).misses_limits
    if problem and checkpoint is None:
        logging.getLogger("reinforge").warning(f"{problem} This is its last one.")
    return _chosen(_read_policies(path, checkpoint)[1], path, name, trust_code)


def _chosen(stored: dict[str, Any], path: str | Path, name: str | None, trust_code: bool) -> Policy:
    trained = [key for key, entry in stored.items() if entry["trained"]]
    if name is None and len(trained) > 1:
        raise CheckpointError(f"{path} has several policies. Name one of: {', '.join(trained)}.")
    if name is not None and name not in stored:
        raise CheckpointError(f"{path} has no policy '{name}'. {suggestion(name, stored)}")
    return build_policy(stored[name or trained[0]], trust_code)


def load_named(path: Path, name: str | None, checkpoint: str | int | None, trust_code: bool) -> tuple[Policy, str]:
    """Returns a policy as `load` does, and the names of its run and checkpoint, as in `pole/2048`."""
    refuse_beyond_limits(path, checkpoint)
    found, stored = _read_policies(path, checkpoint)
    version = found.name if _snapshot_in(checkpoint) is None else checkpoint
    return _chosen(stored, path, name, trust_code), f"{found.parent.parent.name}/{version}"


def load_all(path: str | Path, checkpoint: str | int | None = None, frozen: bool = False) -> dict[str, Policy]:
    """Returns the policies that the run trained, by name. `frozen` adds those that played without being trained."""
    _, stored = _read_policies(path, checkpoint)
    return {name: build_policy(entry, True) for name, entry in stored.items() if frozen or entry["trained"]}


def load_networks(path: str | Path, checkpoint: str | int | None) -> list[Network]:
    """Returns the settings of the networks that the run trained, without building them."""
    _, stored = _read_policies(path, checkpoint)
    return [Network(**entry["spec"]["network"]) for entry in stored.values() if entry["trained"]]


def load_snapshots(path: str | Path, checkpoint: str | int | None) -> dict[int, dict[str, Any]]:
    """Returns the weights of the self-play snapshots from before the checkpoint, by their number of steps."""
    if _snapshot_in(checkpoint) is not None:
        return {}
    return _read(path, checkpoint, _earlier_snapshots)


def _pool_in(found: Checkpoint) -> dict[int, dict[str, Any]]:
    if not found.has("pool"):
        return {}
    return {snapshot["steps"]: snapshot["weights"] for snapshot in found.read("pool")["snapshots"]}


def _earlier_snapshots(found: Checkpoint) -> dict[int, dict[str, Any]]:
    return {steps: weights for steps, weights in _pool_in(found).items() if steps < found.steps}


def snapshot_names(path: str | Path) -> list[str]:
    """Returns the names by which a run's self-play snapshots load, oldest first."""
    return [f"{_SNAPSHOT}{steps}" for steps in sorted(_read(path, "latest", _pool_in))]
