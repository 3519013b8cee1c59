"""The place where a policy keeps what all its actors share."""

from threading import RLock
from typing import Any


class SharedSteps:
    """A policy's deployed steps, so that each is recorded once however many actors there are."""

    def __init__(self) -> None:
        self.by_kind: dict[tuple[Any, ...], Any] = {}
        """The `DeployedStep` for each way of acting."""
        self.lock = RLock()
        """Threads take turns, since a tape has one set of inputs, and acting switches the policy's mode."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Gives a copy of the policy no steps, as these act by the original's weights."""
        return SharedSteps, ()
