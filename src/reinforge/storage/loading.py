"""Loads policies from a run folder, without needing its env or its algorithm."""

from pathlib import Path
from typing import Any

from reinforge.core.errors import CheckpointError
from reinforge.core.settings import suggestion
from reinforge.policy import Policy
from reinforge.storage.checkpoint import Checkpoint
from reinforge.storage.folder import RunFolder
from reinforge.storage.policies import build_policy


def _find(path: str | Path, checkpoint: str | int) -> Checkpoint:
    is_checkpoint = (Path(path) / "checkpoint.json").exists()
    folder = RunFolder(Path(path).absolute().parent.parent) if is_checkpoint else RunFolder.open(path)
    folder.use_script()
    return Checkpoint(Path(path)) if is_checkpoint else folder.checkpoint(checkpoint)


def load(
    path: str | Path, name: str | None = None, *, checkpoint: str | int = "latest", trust_code: bool = False
) -> Policy:
    """Loads a policy from a run folder, or from one checkpoint's folder.

    `name` chooses among several policies. `checkpoint` is `latest`, `best` or a number of steps. Code that the
    checkpoint names by its import path is imported only if `trust_code` is true.
    """
    stored = _find(path, checkpoint).read("policies")
    trained = [key for key, it in stored.items() if it["trained"]]
    if name is None and len(trained) > 1:
        raise CheckpointError(f"{path} has several policies. Name one of: {', '.join(trained)}.")
    if name is not None and name not in stored:
        raise CheckpointError(f"{path} has no policy '{name}'. {suggestion(name, stored)}")
    return build_policy(stored[name or trained[0]], trust_code)


def load_all(path: str | Path, checkpoint: str | int = "latest", frozen: bool = False) -> dict[str, Policy]:
    """Returns the policies that the run trained, by name. `frozen` adds those that played without being trained."""
    stored = _find(path, checkpoint).read("policies")
    return {name: build_policy(it, True) for name, it in stored.items() if frozen or it["trained"]}


def load_snapshots(path: str | Path, checkpoint: str | int) -> dict[int, dict[str, Any]]:
    """Returns the weights of the self-play snapshots from before the checkpoint, by their number of steps."""
    found = _find(path, checkpoint)
    snapshots = found.read("pool")["snapshots"] if found.has("pool") else []
    return {it["steps"]: it["weights"] for it in snapshots if it["steps"] < found.steps}
