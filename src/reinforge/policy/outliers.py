"""Keeps absurd values, such as a sensor's glitch, out of running statistics, which would never forget them."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from reinforge.core.distributed import LearnerGroup
from reinforge.spaces.leaves import Array

FAR = 100.0
"""A value is an outlier if it lies more than this many deviations from the mean."""
FEWEST_ROWS = 32
"""Fewer rows than this do not show what is usual."""
_ALLOWED_OUTLIERS = 8
_ALLOWED_SHARE = 1e-3
_ABSURD_REWARD = 1000.0
_POWERS = np.arange(-128, 129)


def usual_range(values: Array) -> tuple[Array, Array]:
    """Returns the median of each element [..., rows], and the width of its values without the most extreme ones."""
    rows = values.shape[-1]
    trimmed = max(2, rows // 20)
    ordered = np.sort(values, -1)
    return ordered[..., rows // 2], ordered[..., -1 - trimmed] - ordered[..., trimmed]


class Outliers(nn.Module):
    """Replaces the far values of each element, until so many different ones have come that they must be real.

    The same value again does not count, since that is how a sensor says that it has no reading.
    """

    count: Tensor
    latest: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("latest", torch.zeros(shape, dtype=torch.float64))

    def without(self, values: Array, centre: Array, scale: Array, rows: float) -> Array:
        """Returns the values [..., rows] with `centre` in the place of each outlier. `rows` counts all data so far."""
        # An element that has been constant gives no scale, so only a very large change counts.
        size = np.abs(centre)
        scale = np.where(scale > 1e-6 * size + 1e-14, scale, 10 * np.maximum(size, 1))
        is_far = np.abs(values - centre[..., None]) > FAR * scale[..., None]
        if not is_far.any():
            return values
        count = self.count.numpy(force=True).copy()
        latest = self.latest.numpy(force=True).copy()
        for element in map(tuple, np.argwhere(is_far.any(-1))):
            far = values[element][is_far[element]]
            count[element] += len(np.setdiff1d(far, latest[element]))
            latest[element] = far[-1]
        is_real = count > _ALLOWED_OUTLIERS + _ALLOWED_SHARE * rows
        self.count.copy_(torch.as_tensor(np.where(is_real, 0, count)))
        self.latest.copy_(torch.as_tensor(latest))
        return np.where(is_far & ~is_real[..., None], centre[..., None], values)


class AbsurdRewards(nn.Module):
    """Notices up to two rewards that dwarf all others. A third of their size shows that they are real."""

    largest: Tensor
    """The sizes of the three largest rewards, smallest first, each rounded up to a power of two."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("largest", torch.zeros(3, dtype=torch.float64))
        self._add_everywhere: Callable[[Array], None] | None = None

    def note(self, rewards: Array) -> None:
        """Takes the sizes of these rewards [rows] into `largest`."""
        sizes = np.abs(rewards)
        sizes = sizes[sizes > self._buffers["largest"].tolist()[0]]  # type: ignore[union-attr]
        if len(sizes):
            powers = np.ceil(np.log2(sizes)).astype(np.int64).clip(_POWERS[0], _POWERS[-1])
            counts = np.bincount(powers - _POWERS[0], minlength=len(_POWERS))
            add = self._add_everywhere or self._add
            add(counts)

    def _add(self, counts: Array) -> None:
        sizes = np.repeat(2.0**_POWERS, counts.clip(max=3).astype(np.int64))
        self.largest.copy_(torch.as_tensor(np.sort([*self.largest.tolist(), *sizes])[-3:]))

    def synchronise(self, group: LearnerGroup) -> None:
        """From now on, the rewards that any learner notes are noted on all learners."""
        sums = np.zeros(len(_POWERS))
        add_up = group.add_sum(torch.from_numpy(sums), lambda: self._add(sums))

        def add_everywhere(counts: Array) -> None:
            sums[:] = counts
            add_up()

        self._add_everywhere = add_everywhere

    @property
    def largest_usual_return(self) -> float:
        """The size above which a return must hold an absurd reward. It is infinite if there has been none."""
        third, _, first = self._buffers["largest"].tolist()  # type: ignore[union-attr]
        return FAR * third if first > _ABSURD_REWARD * third > 0 else np.inf
