"""Rules for pooling images. They work on one tap of the window at a time, with the channels last."""

import itertools
import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import NamedTuple

import torch

from reinforge.capture.lowering.builder import Builder, lowers, require
from reinforge.capture.lowering.convolution import channels_first, patches_of, per_side
from reinforge.capture.lowering.indexing import scatter_add
from reinforge.capture.operands import Operand

# Each tap takes instructions of its own.
_MOST_TAPS = 25
# Places in an image are counted in float32, which is exact up to here.
_MOST_PIXELS = 2**24


class _Window(NamedTuple):
    size: list[int]
    stride: list[int]
    padding: list[int]

    @classmethod
    def of(cls, x: Operand, size: Sequence[int], stride: Sequence[int], padding: Sequence[int]) -> "_Window":
        require(x.ndim == 4 and x.dtype == torch.float32)
        window = cls(per_side(x, size), per_side(x, stride or size), per_side(x, padding))
        require(math.prod(window.size) <= _MOST_TAPS)
        return window

    def taps(self, b: Builder, image: Operand, fill: float = 0) -> dict[tuple[int, int], Operand]:
        """Returns for each place in the window its values [batch, *positions, channels], in an image of that form."""
        patches = patches_of(b, image, self.size, self.stride, self.padding, fill)
        places = itertools.product(range(self.size[0]), range(self.size[1]))
        return {(row, column): patches.select(3, row).select(3, column) for row, column in places}

    def pixels(self, tap: tuple[int, int], sides: Sequence[int], positions: Sequence[int]) -> torch.Tensor:
        """Returns the pixel [*positions, 1] that a tap reads. For the padding, it is the nearest one of the image."""
        rows, columns = (
            (torch.arange(count) * step - margin + offset).clamp(0, side - 1)
            for count, step, margin, offset, side in zip(positions, self.stride, self.padding, tap, sides, strict=True)
        )
        return (rows[:, None] * sides[1] + columns).float()[..., None]


def _channels_last(b: Builder, x: Operand) -> Operand:
    image = x.move_last(1)
    return image if image.is_contiguous_along(-1) else b.dense(image)


@lowers("max_pool2d_with_indices")
def max_pool(
    b: Builder,
    x: Operand,
    size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> list[Operand]:
    window = _Window.of(x, size, stride, padding)
    sides = x.shape[2:]
    require(set(dilation) == {1} and not ceil_mode and math.prod(sides) <= _MOST_PIXELS)
    taps = window.taps(b, _channels_last(b, x), -math.inf)
    highest = reduce(partial(b.map, "maximum"), taps.values())
    # Of equal values the first wins, so the taps are tried from the last to the first.
    last, *others = reversed(taps)
    index = b.literal(window.pixels(last, sides, highest.shape[1:3])).expand(highest.shape)
    for tap in others:
        pixels = b.literal(window.pixels(tap, sides, highest.shape[1:3]))
        index = b.map("where", b.map("eq", taps[tap], highest), pixels, index)
    return [channels_first(highest), channels_first(index)]


def _flat(image: Operand) -> Operand:
    """Returns a view [batch, channels, pixels] of an image whose rows adjoin."""
    batch, channels, rows, columns = image.shape
    require(image.strides[2] == columns * image.strides[3])
    return image.view((batch, channels, rows * columns), (*image.strides[:2], image.strides[3]))


@lowers("max_pool2d_with_indices_backward")
def max_pool_backward(b: Builder, grad: Operand, x: Operand, *options: Operand) -> None:
    require(x.ndim == 4)
    b.out = _flat(b.out)
    scatter_add(b, b.cast(0, b.dtype).expand(b.out.shape), 2, _flat(options[-1]), _flat(grad))


@lowers("avg_pool2d")
def average_pool(
    b: Builder,
    x: Operand,
    size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Operand:
    window = _Window.of(x, size, stride, padding)
    require(not ceil_mode and (counts_padding or not any(padding)))
    total = reduce(partial(b.map, "add"), window.taps(b, _channels_last(b, x)).values())
    return channels_first(b.map("div", total, divisor or math.prod(window.size)))


@lowers("avg_pool2d_backward")
def average_pool_backward(
    b: Builder,
    grad: Operand,
    x: Operand,
    size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
    counts_padding: bool,
    divisor: int | None,
) -> Operand:
    window = _Window.of(x, size, stride, padding)
    require(not ceil_mode and (counts_padding or not any(padding)))
    batch, channels, rows, columns = x.shape
    top, left = window.padding
    padded = b.new((batch, rows + 2 * top, columns + 2 * left, channels), x.dtype)
    b.copy(padded, 0)
    share = b.map("div", grad.move_last(1), divisor or math.prod(window.size))
    for tap in window._replace(padding=[0, 0]).taps(b, padded).values():
        b.emit("add_float32", [tap.unsqueeze(-1)], [tap.unsqueeze(-1), share.unsqueeze(-1)])
    return channels_first(padded.narrow(1, top, rows).narrow(2, left, columns))
