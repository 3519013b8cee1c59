"""Running means and deviations, which several learners can share."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from reinforge.capture.loops import compiled
from reinforge.core.distributed import LearnerGroup
from reinforge.policy.outliers import FAR, FEWEST_ROWS, Outliers, usual_range
from reinforge.spaces.leaves import Array

_EPSILON = 1e-8


@compiled
def _batch_moments(values: Array, mean: Array, shift: Array, spread: Array) -> None:
    """Finds by what `shift` the mean of values [elements, rows] differs from `mean`, and their variance `spread`."""
    rows = values.shape[1]
    for element in range(len(values)):
        # Counting from the first value keeps a constant exact.
        first = values[element, 0]
        total = 0.0
        for row in range(rows):
            total += values[element, row] - first
        centre = first + total / rows
        squares = 0.0
        for row in range(rows):
            distance = values[element, row] - centre
            squares += distance * distance
        shift[element] = centre - mean[element]
        spread[element] = squares / rows


@compiled
def _merge_moments(mean: Array, variance: Array, weight: float, shift: Array, spread: Array) -> None:
    """Merges in a batch that makes up the share `weight` of all data (Chan et al. 1979)."""
    for element in range(len(mean)):
        between = weight * (1 - weight) * (shift[element] * shift[element])
        variance[element] = (1 - weight) * variance[element] + weight * spread[element] + between
        mean[element] += weight * shift[element]


@compiled
def _fit_epsilon(mean: Array, variance: Array, resolution: float, epsilon: Array) -> None:
    """`resolution` is the relative rounding error of the values' dtype."""
    rounding = min(2 * resolution, 1e-6)
    noise = 1000 * resolution
    for element in range(len(mean)):
        square = mean[element] * mean[element]
        epsilon[element] = _EPSILON
        if variance[element] <= rounding * rounding * square:
            epsilon[element] = max(noise * noise * square, _EPSILON)
        # A deviation counts as real above 1e-5 of the mean, and above float64's rounding errors around 0.
        elif variance[element] > 1e-10 * square + 1e-28:
            epsilon[element] = min(variance[element], _EPSILON)


@compiled
def _may_be_far(shift: Array, spread: Array, variance: Array, rows: int) -> int:
    """Returns 0 if no value of a batch can be far, since all their squared distances together are not."""
    for element in range(len(shift)):
        if spread[element] + shift[element] * shift[element] > FAR * FAR / rows * variance[element]:
            return 1
    return 0


def variance_of(values: Array) -> float:
    """Returns `values.var()` for one axis of floats, in a fifth of the time."""
    shift, spread = np.zeros((2, 1))
    _batch_moments(values[None], shift, shift, spread)
    return float(spread[0])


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
        if not len(values):
            return
        if values.dtype != np.float32:
            values = values.astype(np.float64, copy=False)
        self._add(values.transpose(*range(1, values.ndim), 0))

    def _add(self, values: Array) -> None:
        """Adds a batch [..., rows]."""
        shift, spread = self._moments(values)
        merge = self._merge_everywhere or self._merge
        merge(values.shape[-1], shift, spread)

    def _moments(self, values: Array) -> tuple[Array, Array]:
        """Returns how far the batch's mean is from the running one, and the batch's variance, both flat."""
        mean = self._read("mean")
        shift = np.empty(len(mean))
        spread = np.empty(len(mean))
        _batch_moments(values.reshape(len(mean), values.shape[-1]), mean, shift, spread)
        return shift, spread

    def forget(self) -> None:
        """Lets the next batch replace all data so far."""
        self.count.zero_()

    def _merge(self, rows: float, shift: Array, spread: Array) -> None:
        """Merges in a batch whose mean is `shift` away and whose variance is `spread`."""
        count = self._read("count")
        mean = self._read("mean")
        variance = self._read("variance")
        total = min(count.item(), self._horizon) + rows
        count[0] = total
        _merge_moments(mean, variance, rows / total, shift, spread)
        self._write_back(count=count, mean=mean, variance=variance)
        self._adapt(mean, variance)

    def _adapt(self, mean: Array, variance: Array) -> None:
        """Lets a subclass follow the new statistics."""

    def _read(self, name: str) -> Array:
        """Returns a buffer as a flat array. On the CPU that is a view, and several times quicker than PyTorch."""
        return self._buffers[name].numpy(force=True).reshape(-1)  # type: ignore[union-attr]

    def _write_back(self, **arrays: Array) -> None:
        """Stores the changes to arrays from `_read`, if those are no views."""
        for name, array in arrays.items():
            buffer = self._buffers[name]
            assert buffer is not None
            if not buffer.is_cpu:
                buffer.copy_(torch.as_tensor(array).reshape(buffer.shape))

    def mean_and_deviation(self) -> tuple[float, float]:
        """Returns both as numbers, if there is just one element."""
        return self._read("mean").item(), math.sqrt(self._read("variance").item() + _EPSILON)

    def synchronise(self, group: LearnerGroup) -> None:
        """From now on, a batch that any learner adds is added on all learners."""
        sums = np.zeros((3, self.mean.numel()))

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
        if self._read("adaptive").item():
            epsilon = self._read("epsilon")
            _fit_epsilon(mean, variance, self._resolution, epsilon)
            self._write_back(epsilon=epsilon)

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
        count = self._read("count").item()
        if count < FEWEST_ROWS:
            super()._add(self._checked_first_rows(values.astype(np.float64)))
            return
        rows = values.shape[-1]
        shift, spread = self._moments(values)
        if _may_be_far(shift, spread, self._read("variance"), rows):
            mean = self.mean.numpy(force=True)
            deviation = np.sqrt(self.variance.numpy(force=True))
            usual = self.outliers.without(values.astype(np.float64), mean, deviation, count + rows)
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
