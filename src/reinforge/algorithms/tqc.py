"""Truncated Quantile Critics (Kuznetsov et al. 2020)."""

from typing import ClassVar, Self

from pydantic import model_validator
from torch import Tensor

from reinforge.algorithms.common.critics import quantile_loss
from reinforge.algorithms.sac import SAC, SACObjective
from reinforge.core.registry import register
from reinforge.core.settings import Count, InvalidSettings, Natural
from reinforge.learner import Learner


@register("algorithm", "tqc")
class TQC(SAC):
    """SAC whose critics learn quantiles of the return, and drop the highest from their targets."""

    takes_discrete: ClassVar[bool] = False

    quantiles: Count = 25
    """The number of quantiles that each critic learns."""
    dropped_quantiles: Natural = 2
    """The number of the highest quantiles that the target drops, for each critic. More makes values more cautious."""

    @model_validator(mode="after")
    def _keeps_some(self) -> Self:
        if self.dropped_quantiles >= self.quantiles:
            raise InvalidSettings.at("dropped_quantiles", f"should be below quantiles, which is {self.quantiles}")
        return self

    def build(self, learner: Learner) -> "TQCObjective":
        return TQCObjective(self, learner)


def truncate(quantiles: Tensor, kept: int) -> Tensor:
    """Pools the quantiles [critics, ..., quantiles] of all critics, and keeps the lowest (eq. 11)."""
    return quantiles.movedim(0, -2).flatten(-2).sort(-1).values[..., :kept]


class TQCObjective(SACObjective):
    """Replaces SAC's minimum over critics by truncation, and its squared error by the quantile loss."""

    def __init__(self, settings: TQC, learner: Learner) -> None:
        super().__init__(settings, learner, settings.quantiles)
        self._kept = settings.critics * (settings.quantiles - settings.dropped_quantiles)

    def target_value(self, values: Tensor) -> Tensor:
        return truncate(values, self._kept)

    def actor_value(self, values: Tensor) -> Tensor:
        return values.mean((0, -1))

    def errors(self, values: Tensor, target: Tensor) -> Tensor:
        return quantile_loss(values, target).mean(0)
