"""Rules for operations that create, copy and join tensors."""

from collections.abc import Sequence
from typing import Any

import torch

from reinforge.capture.lowering.builder import Builder, Source, lowers, require
from reinforge.capture.lowering.indexing import index_select
from reinforge.capture.operands import Operand


# Empty tensors are cleared too, or a reused slot could make a result depend on what ran before.
@lowers("empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided")
@lowers("zeros", "zeros_like", "new_zeros", "zero")
def zeros(b: Builder, *arguments: Any, **options: Any) -> Source:
    return 0


@lowers("ones", "ones_like", "new_ones")
def ones(b: Builder, *arguments: Any, **options: Any) -> Source:
    return 1


@lowers("full", "full_like", "new_full", "scalar_tensor", "fill")
def full(b: Builder, *arguments: Source, **options: Any) -> Source:
    return arguments[-1]


@lowers("arange")
def arange(b: Builder, *bounds: float, **options: Any) -> Operand:
    return b.literal(torch.ops.aten.arange(*bounds, dtype=b.out.dtype))


@lowers("linspace")
def linspace(b: Builder, start: Source, end: Source, steps: int, **options: Any) -> Operand:
    require(not isinstance(start, Operand) and not isinstance(end, Operand))
    return b.literal(torch.ops.aten.linspace(start, end, steps, dtype=b.out.dtype))


@lowers("clone", "_to_copy")
def clone(b: Builder, x: Operand, **options: Any) -> Operand:
    return x


@lowers("copy")
def copy(b: Builder, target: Operand, source: Source, non_blocking: bool = False) -> Source:
    return source


@lowers("cat")
def cat(b: Builder, parts: Sequence[Operand], dim: int = 0) -> None:
    start = 0
    for part in parts:
        if part.size:
            b.copy(b.out.narrow(dim, start, part.shape[dim]), part)
            start += part.shape[dim]


@lowers("stack")
def stack(b: Builder, parts: Sequence[Operand], dim: int = 0) -> None:
    for index, part in enumerate(parts):
        b.copy(b.out.select(dim, index), part)


@lowers("select_backward")
def select_backward(b: Builder, grad: Operand, shape: Sequence[int], dim: int, index: int) -> None:
    if shape[dim] > 1:
        b.copy(b.out, 0)
    b.copy(b.out.select(dim, index % shape[dim]), grad)


@lowers("slice_backward")
def slice_backward(b: Builder, grad: Operand, shape: Sequence[int], dim: int, start: int, end: int, step: int) -> None:
    positions = range(shape[dim])[start:end:step]
    if len(positions) < shape[dim]:
        b.copy(b.out, 0)
    b.copy(b.out.narrow(dim, positions.start, len(positions), step), grad)


@lowers("repeat")
def repeat(b: Builder, x: Operand, counts: Sequence[int]) -> None:
    source = x.expand((1,) * (len(counts) - x.ndim) + x.shape)
    shape = []
    strides = []
    for axis, (count, size, stride) in enumerate(zip(counts, source.shape, b.out.strides, strict=True)):
        shape += [count, size]
        strides += [size * stride, stride]
        source = source.unsqueeze(2 * axis)
    b.copy(b.out.view(shape, strides), source)


@lowers("constant_pad_nd")
def pad(b: Builder, x: Operand, margins: Sequence[int], value: float = 0) -> None:
    b.copy(b.out, value)
    inside = b.out
    for from_end, (before, after) in enumerate(zip(margins[::2], margins[1::2], strict=True), 1):
        axis = x.ndim - from_end
        # A negative margin crops.
        length = x.shape[axis] + min(before, 0) + min(after, 0)
        x = x.narrow(axis, max(-before, 0), length)
        inside = inside.narrow(axis, max(before, 0), length)
    b.copy(inside, x)


@lowers("flip")
def flip(b: Builder, x: Operand, dims: Sequence[int]) -> Operand:
    if not x.ndim:
        return x
    for dim in dims:
        x = index_select(b, x, dim, b.literal(torch.arange(x.shape[dim] - 1, -1, -1)))
    return x
