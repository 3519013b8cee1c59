"""Running mean and variance."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from reinforge.core.distributed import LearnerGroup
from reinforge.core.spaces import Array

_EPSILON = 1e-8


class RunningMeanStd(nn.Module):
    """Of everything seen so far, for each element. Before the first update, the mean is 0 and the variance 1."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, shape: tuple[int, ...] = (), horizon: float = np.inf) -> None:
        """The past never weighs more than `horizon` rows."""
        super().__init__()
        self._horizon = horizon
        self._merge_everywhere: Callable[[float, Array, Array], None] | None = None
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(shape, dtype=torch.float64))

    def update(self, values: Array) -> None:
        """Merges in a batch [rows, ...]."""
        if len(values):
            # NumPy reduces a short last axis slowly, so rows go last.
            values = np.moveaxis(values, 0, -1).astype(np.float64, order="C")
            shift = values.mean(-1) - self.mean.numpy(force=True)
            (self._merge_everywhere or self._merge)(values.shape[-1], shift, values.var(-1))

    def _merge(self, rows: float, shift: Array, spread: Array) -> None:
        """Chan et al. 1979, for a batch whose mean is `shift` away."""
        count, mean, variance = (buffer.numpy(force=True) for buffer in (self.count, self.mean, self.variance))
        total = np.minimum(count, self._horizon) + rows
        share = rows / total
        variance = (1 - share) * variance + share * spread + share * (1 - share) * shift**2
        for buffer, value in ((self.count, total), (self.mean, mean + share * shift), (self.variance, variance)):
            buffer.copy_(torch.as_tensor(value))

    def synchronise(self, group: LearnerGroup) -> None:
        """From now on, a batch that any learner adds reaches all."""
        sums = np.zeros((3, *self.mean.shape))

        def merge_sums() -> None:
            shift = sums[1] / sums[0]
            self._merge(sums.flat[0], shift, np.maximum(sums[2] / sums[0] - shift**2, 0))

        add_up = group.add_sum(torch.from_numpy(sums), merge_sums)

        def merge_everywhere(rows: float, shift: Array, spread: Array) -> None:
            sums[0], sums[1], sums[2] = rows, rows * shift, rows * (spread + shift**2)
            add_up()

        self._merge_everywhere = merge_everywhere

    @property
    def deviation(self) -> Tensor:
        return (self.variance + _EPSILON).sqrt()

    def standardize(self, values: Tensor) -> Tensor:
        return ((values.double() - self.mean) / self.deviation).float()

    def restore(self, standardized: Tensor) -> Tensor:
        return (standardized.double() * self.deviation + self.mean).float()


class ScaleFreeMeanStd(RunningMeanStd):
    """For an env's own numbers, which come in any unit.

    The usual epsilon under the square root would hide a feature of size 1e-9, and would let the rounding errors of a
    large constant through. So each element has an epsilon of its own, which is the usual one for all other features.
    """

    epsilon: Tensor
    adaptive: Tensor

    def __init__(self, shape: tuple[int, ...] = (), dtype: Any = np.float64) -> None:
        super().__init__(shape)
        self._resolution = float(np.finfo(dtype if np.dtype(dtype).kind == "f" else np.float64).eps)
        self.register_buffer("epsilon", torch.full(shape, _EPSILON, dtype=torch.float64))
        self.register_buffer("adaptive", torch.tensor(True))

    def _merge(self, rows: float, shift: Array, spread: Array) -> None:
        super()._merge(rows, shift, spread)
        if self.adaptive:
            square, variance = self.mean.numpy(force=True) ** 2, self.variance.numpy(force=True)
            # A deviation counts as real above 1e-5 of the mean, and above float64's rounding errors around 0.
            epsilon = np.where(variance > 1e-10 * square + 1e-28, np.minimum(variance, _EPSILON), _EPSILON)
            only_rounding = variance <= min(2 * self._resolution, 1e-6) ** 2 * square
            noise = (1000 * self._resolution) ** 2 * square
            self.epsilon.copy_(torch.as_tensor(np.where(only_rounding, np.maximum(noise, _EPSILON), epsilon)))

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        # A policy from before these buffers existed has learned with the usual epsilon, and keeps it.
        state.setdefault(f"{prefix}epsilon", torch.full_like(self.epsilon, _EPSILON))
        state.setdefault(f"{prefix}adaptive", torch.tensor(False))
        super()._load_from_state_dict(state, prefix, *rest)

    @property
    def deviation(self) -> Tensor:
        return (self.variance + self.epsilon).sqrt()
