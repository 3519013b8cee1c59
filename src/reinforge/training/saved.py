"""The checkpoint that a run goes on from."""

from typing import Any, NamedTuple, Self

from reinforge.core.errors import CheckpointError
from reinforge.core.keep import Keep
from reinforge.storage.checkpoint import Checkpoint
from reinforge.storage.yaml_form import parse_yaml


class Saved(NamedTuple):
    """A checkpoint with its sections read, but for the replay buffer."""

    checkpoint: Checkpoint
    policies: dict[str, Any]
    training: dict[str, Any]
    pool: dict[str, Any] | None
    attributes: dict[str, Any]
    """The attributes that `set_env` had set on the envs."""
    processes: int | None
    """The number of processes that `workers: auto` had chosen, or None if it is to choose again."""
    keep: Keep

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> Self:
        if not checkpoint.has("training"):
            raise CheckpointError(f"{checkpoint.path} holds only the policy. Start from it with init_from.")
        pool = checkpoint.read("pool") if checkpoint.has("pool") else None
        policies = checkpoint.read("policies")
        training = checkpoint.read("training")
        attributes = parse_yaml(training["env_attributes"], "the checkpoint") or {}
        return cls(checkpoint, policies, training, pool, attributes, training["processes"], Keep())
