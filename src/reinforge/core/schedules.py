"""Schedules for numbers that change over a run, such as a learning rate."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import BeforeValidator, Field, model_validator
from torch import Tensor

from reinforge.core.settings import NonNegative, Settings


class Schedule(Settings):
    """A value that moves from `start` to `end` during training, and then stays at `end`."""

    start: NonNegative
    """The value at step 0."""
    end: NonNegative = 0.0
    """The final value."""
    until: float = Field(1.0, gt=0, le=1)
    """The fraction of the run's steps after which `end` is reached."""
    shape: Literal["linear", "cosine", "exponential"] = "linear"
    """The shape of the curve from `start` to `end`."""

    @model_validator(mode="after")
    def _exponential_avoids_zero(self) -> Self:
        if self.shape == "exponential" and 0 in (self.start, self.end):
            raise ValueError("an exponential schedule needs a start and an end above 0")
        return self

    def at(self, progress: float) -> float:
        fraction = min(progress / self.until, 1.0)
        if self.shape == "exponential":
            return float(self.start * (self.end / self.start) ** fraction)
        if self.shape == "cosine":
            fraction = (1 - math.cos(math.pi * fraction)) / 2
        return self.start + (self.end - self.start) * fraction


def start_of(rate: float | Schedule) -> float:
    """Returns a rate's value at step 0."""
    return rate.start if isinstance(rate, Schedule) else rate


def _read_rate(value: Any) -> float | Schedule:
    if isinstance(value, Schedule):
        return value
    if isinstance(value, Mapping):
        return Schedule(**value)
    if isinstance(value, bool | str) or not hasattr(value, "__float__") or not 0 <= value < math.inf:
        raise ValueError(f"should be a number from 0 up or a schedule like {{start: 1e-3, end: 0}}, but is {value!r}")
    return float(value)


Rate = Annotated[float | Schedule, BeforeValidator(_read_rate)]


class Schedules:
    """A run's scheduled values. They are tensors that change in place, so that captured functions see the changes."""

    def __init__(self, device: torch.device | None = None) -> None:
        self._device = device
        self._moving: dict[str, tuple[Schedule, Tensor]] = {}
        self._fixed: dict[str, float] = {}

    def add(self, name: str, rate: float | Schedule) -> Tensor:
        """Returns a 0-d tensor that follows `rate`.

        It is logged as `name`, with a number added if that name is taken.
        """
        taken = self._fixed | {key: schedule for key, (schedule, _) in self._moving.items()}
        wanted = name
        number = 1
        while name in taken and taken[name] != rate:
            number += 1
            name = f"{wanted}_{number}"
        if isinstance(rate, Schedule):
            return self._moving.setdefault(name, (rate, torch.tensor(rate.start, device=self._device)))[1]
        self._fixed[name] = rate
        return torch.tensor(float(rate), device=self._device)

    def advance(self, progress: float) -> dict[str, float]:
        """Moves every schedule to this fraction of the run, and returns all values by name."""
        values = dict(self._fixed)
        for name, (schedule, tensor) in self._moving.items():
            values[name] = schedule.at(progress)
            tensor.fill_(values[name])
        return values
