"""Rules for convolutions, as matrix products over a view of the input's patches, which is never copied.

Helpers take images as [batch, *sides, channels].
"""

import itertools
import math
import operator
from collections.abc import Sequence

import torch

from reinforge.capture.lowering.builder import Builder, lowers, require
from reinforge.capture.operands import Operand


def channels_first(x: Operand) -> Operand:
    return x.permute([0, x.ndim - 1, *range(1, x.ndim - 1)])


def _region(x: Operand, starts: Sequence[int], sides: Sequence[int]) -> Operand:
    for axis, (start, side) in enumerate(zip(starts, sides, strict=True), 1):
        x = x.narrow(axis, start, side)
    return x


def _padded(b: Builder, x: Operand, before: Sequence[int], sides: Sequence[int], fill: float = 0) -> Operand:
    """Returns `x` padded to an image with these sides."""
    if tuple(sides) == x.shape[1:-1]:
        return x
    padded = b.new((x.shape[0], *sides, x.shape[-1]), x.dtype)
    b.copy(padded, fill)
    b.copy(_region(padded, before, x.shape[1:-1]), x)
    return padded


def patches_of(
    b: Builder, x: Operand, window: Sequence[int], stride: Sequence[int], padding: Sequence[int], fill: float = 0
) -> Operand:
    """Returns a view of the image's patches, as [batch, *positions, *window, channels]."""
    x = _padded(b, x, padding, [side + 2 * margin for side, margin in zip(x.shape[1:-1], padding, strict=True)], fill)
    batch, *sides, channels = x.shape
    batch_stride, *strides, channel_stride = x.strides
    positions = [(side - size) // step + 1 for side, size, step in zip(sides, window, stride, strict=True)]
    jumps = [along * step for along, step in zip(strides, stride, strict=True)]
    return x.view((batch, *positions, *window, channels), (batch_stride, *jumps, *strides, channel_stride))


def _product(b: Builder, left: Operand, right: Operand, initial: Operand | None = None) -> Operand:
    """Multiplies [*rows, *depth] by [*depth, columns]."""
    *depth, columns = right.shape
    rows = left.shape[: -len(depth)]
    result = b.new((*rows, columns), left.dtype)
    out = result
    for _ in depth[:-1]:
        out = out.unsqueeze(-2)
    start = b.dense((initial or b.cast(0, left.dtype)).expand((columns,)))
    reads = [start.unsqueeze(-1), left.unsqueeze(-2), b.dense(right).move_last(-2)]
    b.emit("convolve_float32", [out.unsqueeze(-1)], reads)
    return result


def _input_gradient(b: Builder, grad: Operand, weight: Operand, stride: Sequence[int], sides: Sequence[int]) -> Operand:
    """Returns the gradient of the padded input, whose sides are at least `sides`.

    It is a convolution of `grad` with the mirrored weights, which gives a whole stride of pixels at each position.
    """
    outputs, inputs, *window = weight.shape
    reach = [-(-size // step) for size, step in zip(window, stride, strict=True)]
    positions = [-(-side // step) for side, step in zip(sides, stride, strict=True)]
    mirrored = b.new((*reach, outputs, *stride, inputs), weight.dtype)
    b.copy(mirrored, 0)
    for tap in itertools.product(*map(range, window)):
        source = weight
        target = mirrored.move_last(len(window)).move_last(-2)
        for index, step, length in zip(tap, stride, reach, strict=True):
            source = source.select(2, index)
            target = target.select(0, length - 1 - index // step)
        for index, step in zip(tap, stride, strict=True):
            target = target.select(0, index % step)
        b.copy(target, source)
    margins = [length - 1 for length in reach]
    padded = _padded(b, grad, margins, [count + margin for count, margin in zip(positions, margins, strict=True)])
    patches = patches_of(b, padded, reach, [1] * len(reach), [0] * len(reach))
    columns = math.prod(stride) * inputs
    blocks = _product(b, patches, Operand.dense(mirrored.buffer, mirrored.dtype, (*reach, outputs, columns)))

    # Each position's block of pixels goes to its place: [batch, position, pixel, position, pixel, ..., channels].
    batch = grad.shape[0]
    count = len(stride)
    blocks = Operand.dense(blocks.buffer, blocks.dtype, (batch, *positions, *stride, inputs))
    pairs = (axis + shift for axis in range(1, count + 1) for shift in (0, count))
    image = b.dense(blocks.permute([0, *pairs, -1]))
    return Operand.dense(image.buffer, image.dtype, (batch, *map(operator.mul, positions, stride), inputs))


def per_side(x: Operand, values: Sequence[int]) -> list[int]:
    """Returns one value for each side of the image, since PyTorch also accepts a single value for all of them."""
    return list(values) * ((x.ndim - 2) // len(values))


@lowers("convolution")
def convolve(
    b: Builder,
    x: Operand,
    weight: Operand,
    bias: Operand | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Operand:
    require(x.dtype == torch.float32 and set(dilation) == {1} and not transposed and groups == 1)
    stride = per_side(x, stride)
    padding = per_side(x, padding)
    patches = patches_of(b, x.move_last(1), weight.shape[2:], stride, padding)
    return channels_first(_product(b, patches, weight.move_last(1).move_last(0), bias))


@lowers("convolution_backward")
def convolve_backward(
    b: Builder,
    grad: Operand,
    x: Operand,
    weight: Operand,
    bias_shape: Sequence[int] | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    wanted: Sequence[bool],
) -> list[Operand]:
    require(x.dtype == torch.float32 and set(dilation) == {1} and not transposed and groups == 1)
    stride = per_side(x, stride)
    padding = per_side(x, padding)
    # Asked for the bias's gradient alone, some of PyTorch's backends return that of the weights too.
    require(wanted[1] or not wanted[2])
    grad = grad.move_last(1)
    sides = x.shape[2:]
    places = range(x.ndim - 1)
    results = []
    if wanted[0]:
        padded = _input_gradient(b, grad, weight, stride, [n + 2 * m for n, m in zip(sides, padding, strict=True)])
        results.append(channels_first(_region(padded, padding, sides)))
    if wanted[1]:
        patches = patches_of(b, x.move_last(1), weight.shape[2:], stride, padding)
        by_tap = _product(b, patches.permute([*range(len(places), patches.ndim), *places]), grad)
        results.append(by_tap.permute([-1, -2, *range(len(sides))]))
    if wanted[2]:
        results.append(b.reduce("sum", [grad], places).permute([-1]))
    return results
