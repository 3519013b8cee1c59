"""Rules for arithmetic, comparisons and logic."""

import math
from functools import cache, partial
from typing import Any

import torch

from reinforge.capture.lowering.builder import RULES, Builder, Source, lowers, require, widened
from reinforge.capture.operands import Operand


def same_name(*names: str) -> None:
    """Registers rules for operations whose arguments are exactly those of the formula with the same name."""
    for name in names:
        RULES[name] = partial(lambda name, b, *sources: b.map(name, *sources), name)


same_name("mul", "neg", "abs", "sign", "maximum", "minimum", "where", "lerp", "floor", "ceil", "trunc")
same_name("sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "erf", "atanh")
RULES["sgn"] = RULES["sign"]


def _scaled(b: Builder, x: Source, factor: float) -> Source:
    if factor == 1:
        return x
    return b.map("mul", x, factor)


@lowers("add")
def add(b: Builder, x: Source, y: Source, alpha: float = 1) -> Operand:
    if alpha == 1:
        return b.map("add", x, y)
    return b.map("muladd", y, alpha, x)


@lowers("sub")
def sub(b: Builder, x: Source, y: Source, alpha: float = 1) -> Operand:
    if alpha == 1:
        return b.map("sub", x, y)
    return b.map("muladd", y, -alpha, x)


@lowers("rsub")
def rsub(b: Builder, x: Source, y: Source, alpha: float = 1) -> Operand:
    return sub(b, y, x, alpha)


@lowers("div")
def div(b: Builder, x: Source, y: Source, rounding_mode: str | None = None) -> Operand:
    if rounding_mode == "floor":
        return floor_divide(b, x, y)
    require(rounding_mode is None)
    return b.map("div", x, y)


@lowers("floor_divide")
def floor_divide(b: Builder, x: Source, y: Source) -> Operand:
    # Dividing by a tensor could trap on a zero.
    require(isinstance(y, int) and 0 < y <= (math.inf if b.dtype.is_floating_point else torch.iinfo(b.out.dtype).max))
    return b.map("floor_divide", x, y)


@lowers("remainder")
def remainder(b: Builder, x: Source, y: Source) -> Operand:
    return b.map("sub", x, b.map("mul", floor_divide(b, x, y), y))


@lowers("addcmul")
def addcmul(b: Builder, x: Operand, y: Operand, z: Operand, value: float = 1) -> Operand:
    return b.map("muladd", _scaled(b, y, value), z, x)


@lowers("addcdiv")
def addcdiv(b: Builder, x: Operand, y: Operand, z: Operand, value: float = 1) -> Operand:
    return b.map("add", x, b.map("div", _scaled(b, y, value), z))


@lowers("reciprocal")
def reciprocal(b: Builder, x: Operand) -> Operand:
    return b.map("div", 1, x)


@lowers("rsqrt")
def rsqrt(b: Builder, x: Operand) -> Operand:
    return reciprocal(b, b.map("sqrt", x))


@lowers("round")
def round_to_even(b: Builder, x: Operand, decimals: int = 0) -> Operand:
    require(decimals == 0)
    return b.map("round", x)


@lowers("pow")
def power(b: Builder, x: Source, exponent: Source) -> Source:
    if isinstance(x, Operand):
        match exponent:
            case 0:
                return 1
            case 1:
                return x
            case 2:
                return b.map("mul", x, x)
            case 3:
                return b.map("mul", b.map("mul", x, x), x)
            case 0.5:
                return b.map("sqrt", x)
            case -0.5:
                return rsqrt(b, x)
            case -1:
                return reciprocal(b, x)
            case -2:
                return reciprocal(b, b.map("mul", x, x))
    return b.map("pow", x, exponent)


@lowers("clamp")
def clamp(b: Builder, x: Operand, min: Source | None = None, max: Source | None = None) -> Operand:
    if min is not None and max is not None:
        return b.map("clamp", x, min, max)
    if min is not None:
        return b.map("maximum", x, min)
    assert max is not None
    return b.map("minimum", x, max)


RULES["clamp_min"] = RULES["maximum"]
RULES["clamp_max"] = RULES["minimum"]


@lowers("masked_fill")
def masked_fill(b: Builder, x: Operand, mask: Operand, value: Source) -> Operand:
    return b.map("where", mask, value, x)


@lowers("nan_to_num")
def nan_to_num(
    b: Builder, x: Operand, nan: float | None = None, posinf: float | None = None, neginf: float | None = None
) -> Operand:
    require(x.dtype.is_floating_point)
    largest = torch.finfo(x.dtype).max
    if posinf is None:
        posinf = largest
    if neginf is None:
        neginf = -largest
    result = b.map("where", isnan(b, x), nan or 0.0, x)
    result = b.map("where", b.map("eq", x, math.inf), posinf, result)
    return b.map("where", b.map("eq", x, -math.inf), neginf, result)


@cache
def _promoted(*kinds: Any) -> torch.dtype:
    """Returns the dtype in which PyTorch compares two values, each given as a (dtype, ndim) or a Python type."""
    examples = []
    for kind in kinds:
        if isinstance(kind, tuple):
            dtype, ndim = kind
            examples.append(torch.empty((1,) * ndim, dtype=dtype))
        else:
            examples.append(kind())
    return torch.result_type(*examples)


def _compare(name: str, b: Builder, x: Operand, y: Source) -> Operand:
    kinds: list[Any] = [(side.dtype, side.ndim) if isinstance(side, Operand) else type(side) for side in (x, y)]
    common = _promoted(*kinds)
    return b.map(name, b.cast(x, common), b.cast(y, common), dtype=widened(common))


def _bitwise(name: str, b: Builder, *sources: Source) -> Operand:
    dtype = torch.bool if b.out.dtype == torch.bool else torch.int64
    return b.map(f"bitwise_{name}", *sources, dtype=dtype)


def _logical(name: str, b: Builder, *sources: Source) -> Operand:
    return b.map(f"bitwise_{name}", *sources, dtype=torch.bool)


RULES.update({name: partial(_compare, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")})
RULES.update({f"bitwise_{name}": partial(_bitwise, name) for name in ("and", "or", "xor", "not")})
RULES.update({f"logical_{name}": partial(_logical, name) for name in ("and", "or", "xor", "not")})


@lowers("isnan")
def isnan(b: Builder, x: Operand) -> Operand:
    return _compare("ne", b, x, x)


@lowers("isinf")
def isinf(b: Builder, x: Operand) -> Operand:
    return _compare("eq", b, b.map("abs", x, dtype=widened(x.dtype)), math.inf)
