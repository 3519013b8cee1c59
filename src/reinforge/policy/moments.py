"""Running mean and variance."""

import numpy as np
import torch
from torch import Tensor, nn

from reinforge.spaces import Array


class Moments(nn.Module):
    """Of everything seen so far, for each element. Before the first update, the mean is 0 and the variance 1."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, shape: tuple[int, ...] = (), horizon: float = np.inf) -> None:
        """The past never weighs more than `horizon` rows."""
        super().__init__()
        self._horizon = horizon
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(shape, dtype=torch.float64))

    def update(self, values: Array) -> None:
        """Merges in a batch [rows, ...] (Chan et al. 1979)."""
        if not len(values):
            return
        # NumPy reduces a short last axis slowly, so rows go last.
        values = np.moveaxis(values, 0, -1).astype(np.float64, order="C")
        count, mean, variance = (buffer.numpy(force=True) for buffer in (self.count, self.mean, self.variance))
        total = np.minimum(count, self._horizon) + values.shape[-1]
        share, shift = values.shape[-1] / total, values.mean(-1) - mean
        variance = (1 - share) * variance + share * values.var(-1) + share * (1 - share) * shift**2
        for buffer, value in ((self.count, total), (self.mean, mean + share * shift), (self.variance, variance)):
            buffer.copy_(torch.as_tensor(value))

    @property
    def deviation(self) -> Tensor:
        return (self.variance + 1e-8).sqrt()

    def standardize(self, values: Tensor) -> Tensor:
        return ((values.double() - self.mean) / self.deviation).float()

    def restore(self, standardized: Tensor) -> Tensor:
        return (standardized.double() * self.deviation + self.mean).float()
