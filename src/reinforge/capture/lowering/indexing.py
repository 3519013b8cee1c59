"""Rules for reading and writing at indices. They all come down to a gather or a scatter along one axis."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch

from reinforge.capture.lowering.builder import DTYPE_NAMES, Builder, Source, lowers, require
from reinforge.capture.operands import Operand


def _along(x: Operand, dim: int, shape: Sequence[int]) -> Operand:
    """Returns a view of `x` with the axes of an index of this shape, and its own axis `dim` as the depth."""
    require(x.ndim > 0 and x.ndim == len(shape))
    strides = [0 if axis == dim % x.ndim else stride for axis, stride in enumerate(x.strides)]
    return x.view([*shape, x.shape[dim]], [*strides, x.strides[dim]])


def _spread(index: Operand, dim: int, shape: Sequence[int]) -> Operand:
    """Returns a view of a one-dimensional index that has this shape and varies only along `dim`."""
    stride = index.strides[0] if index.ndim else 0
    return index.view(shape, [stride if axis == dim % len(shape) else 0 for axis in range(len(shape))])


def _gather(b: Builder, source: Operand, index: Operand) -> Operand:
    result = b.new(source.shape[:-1], source.dtype)
    b.emit(f"gather_{source.dtype.itemsize}", [result.unsqueeze(-1)], [source, index.unsqueeze(-1)])
    return result


def _scatter(b: Builder, target: Operand, index: Operand, values: Operand, accumulate: bool) -> None:
    require(not accumulate or target.dtype == b.dtype)
    if accumulate:
        kernel = f"scatter_add_{DTYPE_NAMES[target.dtype]}"
    else:
        kernel = f"scatter_{target.dtype.itemsize}"
    b.emit(kernel, [target], [values.unsqueeze(-1), index.unsqueeze(-1)])


@lowers("gather")
def gather(b: Builder, x: Operand, dim: int, index: Operand, sparse_grad: bool = False) -> Operand:
    return _gather(b, _along(x, dim, index.shape), b.cast(index, torch.int64))


@lowers("index_select")
def index_select(b: Builder, x: Operand, dim: int, index: Operand) -> Operand:
    require(x.ndim)
    return gather(b, x, dim, _spread(b.cast(index, torch.int64), dim, x.narrow(dim, 0, index.size).shape))


@lowers("embedding")
def embedding(b: Builder, table: Operand, index: Operand, *options: Any) -> Operand:
    source = table.move_last(0).expand((*index.shape, *table.shape[::-1]))
    return _gather(b, source, b.cast(index, torch.int64).unsqueeze(-1))


@lowers("embedding_dense_backward")
def embedding_backward(b: Builder, grad: Operand, index: Operand, rows: int, padding: int, by_frequency: bool) -> None:
    require(not by_frequency)
    b.copy(b.out, 0)
    _scatter(b, b.out.move_last(0), b.cast(index, torch.int64).unsqueeze(-1), grad, accumulate=True)
    if padding >= 0:
        b.copy(b.out.select(0, padding), 0)


@lowers("scatter")
def scatter(b: Builder, x: Operand, dim: int, index: Operand, source: Source, reduce: str | None = None) -> None:
    require(reduce in (None, "add"))
    values = b.cast(source, x.dtype)
    if values.ndim:
        values = values.view(index.shape, values.strides)
    b.copy(b.out, x)
    _scatter(b, _along(b.out, dim, index.shape), b.cast(index, torch.int64), values, accumulate=reduce == "add")


@lowers("scatter_add")
def scatter_add(b: Builder, x: Operand, dim: int, index: Operand, source: Operand) -> None:
    scatter(b, x, dim, index, source, "add")


@lowers("index_add")
def index_add(b: Builder, x: Operand, dim: int, index: Operand, source: Operand, alpha: float = 1) -> None:
    require(source.ndim and alpha == 1)
    scatter_add(b, x, dim, _spread(index, dim, source.shape), source)


def _locate(b: Builder, x: Operand, indices: Sequence[Operand | None]) -> tuple[Operand, Operand]:
    """Returns a view of `x` and one index into its depth, for advanced indexing along adjacent axes.

    The view has the result's axes, and the indexed axes are merged into its depth.
    """
    used = {axis: index for axis, index in enumerate(indices) if index is not None}
    first = min(used)
    stop = max(used) + 1
    item = x.dtype.itemsize
    require(len(used) == stop - first and all(index.dtype in (torch.int64, torch.int32) for index in used.values()))
    offsets = [
        b.map("locate", index, x.shape[axis], x.strides[axis] // item, dtype=torch.int64)
        for axis, index in used.items()
    ]
    offset = reduce(lambda left, right: b.map("add", left, right, dtype=torch.int64), offsets)
    span = (x.permute(list(used)).end - x.offset) // item
    view = x.view(
        [*x.shape[:first], *offset.shape, *x.shape[stop:], span],
        [*x.strides[:first], *[0] * offset.ndim, *x.strides[stop:], item],
    )
    for _ in x.shape[stop:]:
        offset = offset.unsqueeze(-1)
    return view, offset


@lowers("index")
def read_at(b: Builder, x: Operand, indices: Sequence[Operand | None]) -> Operand:
    return _gather(b, *_locate(b, x, indices))


@lowers("index_put")
def write_at(
    b: Builder, x: Operand, indices: Sequence[Operand | None], values: Operand, accumulate: bool = False
) -> None:
    b.copy(b.out, x)
    target, offset = _locate(b, b.out, indices)
    require(values.ndim < target.ndim)
    _scatter(b, target, offset, b.cast(values, x.dtype), accumulate)
