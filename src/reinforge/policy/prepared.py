"""Tells inputs that have been through the connectors from stored ones, so that none are normalised twice."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

from torch import Tensor

from reinforge.capture.named import Tensors
from reinforge.core.errors import SettingsError
from reinforge.policy.networks.modes import holding

_in_added_loss = ContextVar("in_added_loss", default=False)


class Prepared(dict[str, Tensor]):
    """A network's inputs. `stored` has the other columns of the same rows, such as the mask. `|` keeps both."""

    def __init__(self, inputs: Mapping[str, Tensor], stored: Tensors) -> None:
        super().__init__(inputs)
        self.stored = stored

    def __or__(self, other: Any) -> "Prepared":  # type: ignore[override]
        return Prepared({**self, **other}, self.stored)

    def copy(self) -> "Prepared":
        return self | {}


def with_stored(inputs: Tensors) -> Tensors:
    """Returns the inputs together with the mask and the critic-only columns of their rows."""
    if isinstance(inputs, Prepared):
        return {**inputs.stored, **inputs}
    return inputs


def added_loss() -> AbstractContextManager[None]:
    """Marks the block as a call of an added loss, in which `refuse_unclear` applies."""
    return holding(_in_added_loss, True)


def refuse_unclear(inputs: Tensors) -> None:
    """Raises for a dict that an added loss has put together, which may hold prepared inputs or stored ones."""
    if _in_added_loss.get() and "valid" not in inputs:
        raise SettingsError(
            "algorithm.losses: the policy cannot tell whether this new dict is normalised already. Pass "
            "`batch.inputs | changes` or `batch.next_inputs | changes`, or `batch.columns | changes` for stored values."
        )
