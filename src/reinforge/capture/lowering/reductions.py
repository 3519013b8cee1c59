"""Rules for operations along axes."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from reinforge.capture.lowering.builder import DTYPE_NAMES, RULES, Builder, lowers, require, widened
from reinforge.capture.operands import Operand

Dims = Sequence[int] | int | None
# Beyond this length PyTorch's sort beats the kernel's insertion sort.
_LONGEST_SORT = 160


def axes_of(x: Operand, dim: Dims) -> list[int]:
    """Returns the axes that PyTorch's argument `dim` stands for, sorted and not negative."""
    if not x.ndim:
        return []
    if isinstance(dim, int):
        return [dim % x.ndim]
    return sorted(axis % x.ndim for axis in dim or range(x.ndim))


def _reduce(name: str, b: Builder, sources: Sequence[Operand], dim: Dims, keepdim: bool) -> Operand:
    axes = axes_of(sources[0], dim)
    result = b.reduce(name, [b.cast(source, widened(source.dtype)) for source in sources], axes)
    if keepdim:
        return result
    return result.permute([axis for axis in range(result.ndim) if axis not in axes])


def _count(x: Operand, dim: Dims) -> int:
    return math.prod(x.shape[axis] for axis in axes_of(x, dim))


@lowers("sum")
def total(b: Builder, x: Operand, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Operand:
    return _reduce("sum", b, [b.cast(x, dtype or b.dtype)], dim, keepdim)


@lowers("mean")
def average(b: Builder, x: Operand, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Operand:
    return b.map("div", total(b, x, dim, keepdim), _count(x, dim))


@lowers("var")
def variance(b: Builder, x: Operand, dim: Dims = None, *, correction: Any = None, keepdim: bool = False) -> Operand:
    centred = b.map("sub", x, average(b, x, dim, True))
    if correction is None:
        correction = 1
    freedom = max(0, _count(x, dim) - correction)
    return b.map("div", _reduce("dot", b, [centred, centred], dim, keepdim), freedom)


@lowers("std")
def deviation(b: Builder, x: Operand, dim: Dims = None, **options: Any) -> Operand:
    return b.map("sqrt", variance(b, x, dim, **options))


@lowers("var_mean")
def variance_and_mean(
    b: Builder, x: Operand, dim: Dims = None, *, correction: Any = None, keepdim: bool = False
) -> list[Operand]:
    return [variance(b, x, dim, correction=correction, keepdim=keepdim), average(b, x, dim, keepdim)]


@lowers("linalg_vector_norm")
def norm(
    b: Builder, x: Operand, order: float = 2, dim: Dims = None, keepdim: bool = False, dtype: Any = None
) -> Operand:
    require(order == 2)
    x = b.cast(x, b.dtype)
    return b.map("sqrt", _reduce("dot", b, [x, x], dim, keepdim))


@lowers("logsumexp")
def logsumexp(b: Builder, x: Operand, dim: Dims, keepdim: bool = False) -> Operand:
    axes = axes_of(x, dim)
    top = b.reduce("amax", [b.cast(x, b.dtype)], axes)
    top = b.map("where", b.map("eq", b.map("abs", top), math.inf), 0, top)
    result = b.map("add", b.map("log", b.reduce("sum", [b.map("exp", b.map("sub", x, top))], axes)), top)
    if keepdim:
        return result
    return result.permute([axis for axis in range(x.ndim) if axis not in axes])


def _extreme(name: str, b: Builder, x: Operand, dim: Dims = None, keepdim: bool = False) -> Operand:
    return _reduce(name, b, [x], dim, keepdim)


def _truth(name: str, b: Builder, x: Operand, dim: Dims = None, keepdim: bool = False) -> Operand:
    require(dim != ())  # An empty `dim` means no axes for `any` and `all`, but every axis for the other reductions.
    return _reduce(name, b, [b.cast(x, torch.bool)], dim, keepdim)


def _position(name: str, b: Builder, x: Operand, dim: int | None = None, keepdim: bool = False) -> Operand:
    if dim is None:
        x = b.dense(x).view([x.size], [x.dtype.itemsize])
    source = b.cast(x, widened(x.dtype)).move_last(dim or 0)
    result = b.new(source.shape[:-1], torch.int64)
    b.emit(f"{name}_{DTYPE_NAMES[source.dtype]}", [result.unsqueeze(-1)], [source])
    if keepdim and dim is not None and x.ndim:
        return result.unsqueeze(dim)
    return result


def _extreme_and_position(
    name: str, b: Builder, x: Operand, dim: int | None = None, keepdim: bool = False, **outs: Operand
) -> list[Operand]:
    require(not isinstance(dim, Operand))
    values = _extreme(f"a{name}", b, x, dim, keepdim)
    if dim is None:
        return [values]
    return [values, _position(f"arg{name}", b, x, dim, keepdim)]


for _name in ("max", "min"):
    RULES[f"a{_name}"] = partial(_extreme, f"a{_name}")
    RULES[f"arg{_name}"] = partial(_position, f"arg{_name}")
    RULES[_name] = partial(_extreme_and_position, _name)
RULES["any"] = partial(_truth, "amax")
RULES["all"] = partial(_truth, "amin")


@lowers("cumsum")
def cumsum(b: Builder, x: Operand, dim: int, dtype: Any = None) -> Operand:
    result = b.new(x.shape, b.dtype)
    source = b.cast(b.cast(x, b.out.dtype), b.dtype)
    b.emit(f"cumsum_{DTYPE_NAMES[b.dtype]}", [result.move_last(dim)], [source.move_last(dim)])
    return result


@lowers("sort")
def sort(b: Builder, x: Operand, dim: int = -1, descending: bool = False, **options: Any) -> list[Operand]:
    source = b.cast(x, b.dtype).move_last(dim)
    require(source.shape[-1] <= _LONGEST_SORT)
    results = [b.new(x.shape, b.dtype), b.new(x.shape, torch.int64)]
    name = "sort_descending" if descending else "sort"
    b.emit(f"{name}_{DTYPE_NAMES[b.dtype]}", [result.move_last(dim) for result in results], [source])
    return results
