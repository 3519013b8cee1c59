"""Running means and deviations, which several learners can share."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from reinforge.core.distributed import LearnerGroup
from reinforge.policy.outliers import FAR, FEWEST_ROWS, Outliers, usual_range
from reinforge.spaces.leaves import Array

_EPSILON = 1e-8


class RunningMeanStd(nn.Module):
    """The mean and variance of each element over all data so far. Before the first update, they are 0 and 1."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, shape: tuple[int, ...] = (), horizon: float = np.inf) -> None:
        """All earlier data together never weighs more than `horizon` rows."""
        super().__init__()
        self._horizon = horizon
        self._merge_everywhere: Callable[[float, Array, Array], None] | None = None
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(shape, dtype=torch.float64))

    def update(self, values: Array) -> None:
        """Adds a batch [rows, ...] to the statistics."""
        if len(values):
            # NumPy reduces across a short last axis slowly, so the rows are moved last.
            self._add(values.transpose(*range(1, values.ndim), 0).astype(np.float64, order="C"))

    def _add(self, values: Array) -> None:
        """Adds a batch [..., rows]."""
        shift, spread = self._moments(values)
        merge = self._merge_everywhere or self._merge
        merge(values.shape[-1], shift, spread)

    def _moments(self, values: Array) -> tuple[Array, Array]:
        """Returns how far the batch's mean is from the running one, and the batch's variance."""
        rows = values.shape[-1]
        mean = np.add.reduce(values, -1, keepdims=True) / rows
        return mean[..., 0] - self._read("mean"), np.add.reduce(np.square(values - mean), -1) / rows

    def forget(self) -> None:
        """Lets the next batch replace all data so far."""
        self._assign("count", np.zeros(()))

    def _merge(self, rows: float, shift: Array, spread: Array) -> None:
        """Merges in a batch whose mean is `shift` away and whose variance is `spread` (Chan et al. 1979)."""
        count = self._read("count")
        mean = self._read("mean")
        variance = self._read("variance")
        total = np.minimum(count, self._horizon) + rows
        weight = rows / total
        variance = (1 - weight) * variance + weight * spread + weight * (1 - weight) * shift**2
        mean = mean + weight * shift
        self._assign("count", total)
        self._assign("mean", mean)
        self._assign("variance", variance)
        self._adapt(mean, variance)

    def _adapt(self, mean: Array, variance: Array) -> None:
        """Lets a subclass follow the new statistics."""

    # These two run for every rollout, and NumPy's view of a buffer is several times quicker than PyTorch's calls.
    def _read(self, name: str) -> Array:
        return self._buffers[name].numpy(force=True)  # type: ignore[union-attr]

    def _assign(self, name: str, value: Array) -> None:
        buffer = self._buffers[name]
        assert buffer is not None
        if buffer.is_cpu:
            buffer.numpy()[...] = value
        else:
            buffer.copy_(torch.as_tensor(value))

    def synchronise(self, group: LearnerGroup) -> None:
        """From now on, a batch that any learner adds is added on all learners."""
        sums = np.zeros((3, *self.mean.shape))

        def merge_sums() -> None:
            shift = sums[1] / sums[0]
            self._merge(sums.flat[0], shift, np.maximum(sums[2] / sums[0] - shift**2, 0))

        add_up = group.add_sum(torch.from_numpy(sums), merge_sums)

        def merge_everywhere(rows: float, shift: Array, spread: Array) -> None:
            sums[0] = rows
            sums[1] = rows * shift
            sums[2] = rows * (spread + shift**2)
            add_up()

        self._merge_everywhere = merge_everywhere

    @property
    def deviation(self) -> Tensor:
        return (self.variance + _EPSILON).sqrt()

    def standardize(self, values: Tensor) -> Tensor:
        """Returns the values [..., *shape] less the mean and over the deviation, in float32."""
        return ((values.double() - self.mean) / self.deviation).float()

    def restore(self, standardized: Tensor) -> Tensor:
        """Undoes `standardize`."""
        return (standardized.double() * self.deviation + self.mean).float()


class ScaleFreeMeanStd(RunningMeanStd):
    """Statistics for an env's own numbers, which can come in any unit.

    The usual epsilon under the square root would hide a feature of size 1e-9, and would magnify the rounding errors of
    a large constant. So each element has an epsilon of its own, which for ordinary features is the usual one.
    """

    epsilon: Tensor
    adaptive: Tensor

    def __init__(self, shape: tuple[int, ...] = (), dtype: Any = np.float64) -> None:
        super().__init__(shape)
        self._resolution = float(np.finfo(dtype if np.dtype(dtype).kind == "f" else np.float64).eps)
        self.register_buffer("epsilon", torch.full(shape, _EPSILON, dtype=torch.float64))
        self.register_buffer("adaptive", torch.tensor(True))

    def _adapt(self, mean: Array, variance: Array) -> None:
        if self._read("adaptive"):
            square = mean**2
            # A deviation counts as real above 1e-5 of the mean, and above float64's rounding errors around 0.
            epsilon = np.where(variance > 1e-10 * square + 1e-28, np.minimum(variance, _EPSILON), _EPSILON)
            only_rounding = variance <= min(2 * self._resolution, 1e-6) ** 2 * square
            noise = (1000 * self._resolution) ** 2 * square
            self._assign("epsilon", np.where(only_rounding, np.maximum(noise, _EPSILON), epsilon))

    @property
    def deviation(self) -> Tensor:
        return (self.variance + self.epsilon).sqrt()


class ObservationStatistics(ScaleFreeMeanStd):
    """Statistics that leave out outliers. One of those would flatten its feature for the rest of the run."""

    def __init__(self, shape: tuple[int, ...], dtype: Any) -> None:
        super().__init__(shape, dtype)
        self.outliers = Outliers(shape)
        self._first_rows: list[Array] = []

    def _add(self, values: Array) -> None:
        count = float(self._read("count"))
        if count < FEWEST_ROWS:
            super()._add(self._checked_first_rows(values))
            return
        rows = values.shape[-1]
        shift, spread = self._moments(values)
        variance = self._read("variance")
        # No value can be far if all their squared distances together are not.
        if (spread + shift * shift > FAR**2 / rows * variance).any():
            usual = self.outliers.without(values, self._read("mean"), np.sqrt(variance), count + rows)
            if usual is not values:
                shift, spread = self._moments(usual)
        merge = self._merge_everywhere or self._merge
        merge(rows, shift, spread)

    def _checked_first_rows(self, values: Array) -> Array:
        """Returns the values [..., rows] to add, while there are too few rows to show what is usual.

        The first rows are judged by each other once there are enough. An outlier restarts the statistics.
        """
        # Learners that share the statistics cannot restart them, since each knows only its own rows.
        earlier = [] if self._merge_everywhere else self._first_rows
        together = np.concatenate([*earlier, values], -1)
        if together.shape[-1] < FEWEST_ROWS:
            self._first_rows = [together]
            return values
        self._first_rows = []
        usual = self.outliers.without(together, *usual_range(together), together.shape[-1])
        if np.array_equal(usual, together):
            return values
        if earlier:
            self.forget()
        return usual
