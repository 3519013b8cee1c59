"""What each element-wise kernel computes. A parameter called `mask` is boolean; the rest share one dtype."""

import inspect
import math
from collections.abc import Callable
from typing import NamedTuple

from reinforge.capture.kernels import functions
from reinforge.capture.kernels.functions import exp, expm1, log1p, maximum, minimum, normal_cdf, sigmoid, tanh
from reinforge.capture.kernels.language import Value, where

FLOATS = ("float32", "float64")
NUMBERS = (*FLOATS, "int64")
_GELU_SCALE = math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715


class Formula(NamedTuple):
    """The definition of an element-wise kernel, which is compiled once for each of its dtypes."""

    compute: Callable[..., Value]
    parameters: tuple[str, ...]
    dtypes: tuple[str, ...]
    is_predicate: bool
    # "cheap" is bound by memory, "series" by arithmetic, and "scalar" takes one element at a time.
    effort: str


FORMULAS: dict[str, Formula] = {}


def _define(
    dtypes: tuple[str, ...], effort: str, *, is_predicate: bool = False, **formulas: Callable[..., Value]
) -> None:
    for name, compute in formulas.items():
        FORMULAS[name] = Formula(compute, tuple(inspect.signature(compute).parameters), dtypes, is_predicate, effort)


def _lerp(start: Value, end: Value, weight: Value) -> Value:
    near_start = abs(weight) < 0.5
    return where(near_start, weight, weight - 1).muladd(end - start, where(near_start, start, end))


def floor_divide(a: Value, b: Value) -> Value:
    """Divides by a positive integer."""
    quotient = a / b
    return where(quotient * b > a, quotient - 1, quotient)


def _locate(index: Value, size: Value, stride: Value) -> Value:
    """Returns the offset of a Python-style index.

    Out of range, it is so negative that no sum of offsets can hide it.
    """
    wrapped = where(index < 0, index + size, index)
    return where((wrapped >= 0) & (wrapped < size), wrapped * stride, -(2**56))


def _silu_backward(grad: Value, x: Value) -> Value:
    gate = sigmoid(x)
    return grad * gate * (1 + x * (1 - gate))


def _gelu_gate(x: Value) -> Value:
    return tanh(_GELU_SCALE * (x + _GELU_CUBIC * x * x * x))


def _gelu_tanh_backward(grad: Value, x: Value) -> Value:
    gate = _gelu_gate(x)
    return grad * 0.5 * (1 + gate + x * (1 - gate * gate) * _GELU_SCALE * (1 + 3 * _GELU_CUBIC * x * x))


_define(
    NUMBERS,
    "cheap",
    add=lambda a, b: a + b,
    sub=lambda a, b: a - b,
    mul=lambda a, b: a * b,
    muladd=lambda a, b, c: a.muladd(b, c),
    neg=lambda x: -x,
    abs=lambda x: abs(x),
    sign=lambda x: where(x > 0, 1, where(x < 0, -1, x.like(0))),
    relu=lambda x: x.at_least(0),
    maximum=maximum,
    minimum=minimum,
    clamp=lambda x, low, high: minimum(maximum(x, low), high),
    where=lambda mask, a, b: where(mask, a, b),
)
_define(
    NUMBERS,
    "cheap",
    is_predicate=True,
    eq=lambda a, b: a.equals(b),
    ne=lambda a, b: a.differs(b),
    lt=lambda a, b: a < b,
    le=lambda a, b: a <= b,
    gt=lambda a, b: a > b,
    ge=lambda a, b: a >= b,
)
_define(
    ("bool", "int64"),
    "cheap",
    bitwise_and=lambda a, b: a & b,
    bitwise_or=lambda a, b: a | b,
    bitwise_xor=lambda a, b: a ^ b,
    bitwise_not=lambda x: ~x,
)
_define(("int64",), "scalar", floor_divide=floor_divide, locate=_locate)
_define(
    FLOATS,
    "cheap",
    div=lambda a, b: a / b,
    sqrt=lambda x: x.intrinsic("sqrt"),
    floor=lambda x: x.intrinsic("floor"),
    ceil=lambda x: x.intrinsic("ceil"),
    trunc=lambda x: x.intrinsic("trunc"),
    round=lambda x: x.intrinsic("rint"),
    lerp=_lerp,
    tanh_backward=lambda grad, y: grad * (-y).muladd(y, 1),
    sigmoid_backward=lambda grad, y: grad * (1 - y) * y,
    threshold_backward=lambda grad, x, threshold: where(x <= threshold, 0, grad),
    leaky_relu_backward=lambda grad, x, slope: where(x > 0, grad, grad * slope),
    huber=lambda error, delta: where(abs(error) < delta, 0.5 * error * error, delta * (abs(error) - 0.5 * delta)),
)
_define(
    FLOATS,
    "series",
    exp=exp,
    expm1=expm1,
    log=functions.log,
    log1p=log1p,
    tanh=tanh,
    sigmoid=sigmoid,
    softplus=lambda x, beta, threshold: where(x * beta > threshold, x, log1p(exp(x * beta)) / beta),
    softplus_backward=lambda grad, x, beta, threshold: where(x * beta > threshold, grad, grad * sigmoid(x * beta)),
    log_sigmoid=lambda x: x.at_most(0) - log1p(exp(-abs(x))),
    elu=lambda x, negative, positive, rate: where(x > 0, x * positive, expm1(x * rate) * negative),
    silu=lambda x: x / (1 + exp(-x)),
    silu_backward=_silu_backward,
    gelu=lambda x: x * normal_cdf(x),
    gelu_backward=lambda grad, x: grad * (normal_cdf(x) + x * exp(-0.5 * x * x) / math.sqrt(2 * math.pi)),
    gelu_tanh=lambda x: 0.5 * x * (1 + _gelu_gate(x)),
    gelu_tanh_backward=_gelu_tanh_backward,
)
_define(
    FLOATS,
    "scalar",
    pow=lambda base, exponent: base.libm("pow", exponent),
    sin=lambda x: x.libm("sin"),
    cos=lambda x: x.libm("cos"),
    erf=lambda x: x.libm("erf"),
    atanh=lambda x: x.libm("atanh"),
)
