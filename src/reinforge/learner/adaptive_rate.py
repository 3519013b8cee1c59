"""A learning rate that follows the KL divergence of each update."""

from torch import Tensor

_STEP = 1.5
_TOLERANCE = 2.0
_LOWEST = 1e-5
_HIGHEST = 1e-2


class AdaptiveRate:
    """Moves a minimizer's `rate` so that the KL divergence stays within a factor of two of `desired_kl`."""

    def __init__(self, rate: Tensor, start: float, desired_kl: float) -> None:
        self._rate = rate
        self._start = start
        self._desired_kl = desired_kl
        self.factor = 1.0
        """The rate over its start. This is what is saved, so that a fork's new `learning_rate` takes effect."""

    def follow(self, kl: float) -> None:
        """Chooses the next update's rate from this update's mean KL divergence."""
        if kl > self._desired_kl * _TOLERANCE:
            self.factor /= _STEP
        elif kl < self._desired_kl / _TOLERANCE:
            self.factor *= _STEP
        # A start beyond a limit moves that limit.
        lowest = min(_LOWEST / self._start, 1.0)
        highest = max(_HIGHEST / self._start, 1.0)
        self.factor = min(max(self.factor, lowest), highest)

    def apply(self) -> float:
        """Gives the minimizer the present rate, and returns it."""
        value = self._start * self.factor
        self._rate.fill_(value)
        return value
