"""Policies from a run folder, without its env or its algorithm."""

from pathlib import Path
from typing import Any

from reinforge.errors import CheckpointError
from reinforge.policy import Policy
from reinforge.settings import suggestion
from reinforge.storage.checkpoint import Checkpoint
from reinforge.storage.folder import RunFolder
from reinforge.storage.policies import build_policy


def _stored_policies(path: str | Path, checkpoint: str | int) -> dict[str, Any]:
    is_checkpoint = (Path(path) / "checkpoint.json").exists()
    found = Checkpoint(Path(path)) if is_checkpoint else RunFolder.open(path).checkpoint(checkpoint)
    return dict(found.read("policies"))


def load(
    path: str | Path, name: str | None = None, *, checkpoint: str | int = "latest", trust_code: bool = False
) -> Policy:
    """A policy from a run folder, or from one checkpoint's folder. `checkpoint` is `latest`, `best` or its steps.

    Code that the checkpoint names by its import path is imported only with `trust_code`.
    """
    stored = _stored_policies(path, checkpoint)
    if name is None and len(stored) > 1:
        raise CheckpointError(f"{path} has several policies. Name one of: {', '.join(stored)}.")
    if name is not None and name not in stored:
        raise CheckpointError(f"{path} has no policy '{name}'. {suggestion(name, stored)}")
    return build_policy(stored[name or next(iter(stored))], trust_code)


def load_all(path: str | Path, checkpoint: str | int = "latest") -> dict[str, Policy]:
    return {name: build_policy(stored, True) for name, stored in _stored_policies(path, checkpoint).items()}
