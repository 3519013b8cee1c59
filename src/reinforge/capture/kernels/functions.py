"""Elementary functions. In float32 they are series that work on whole vectors; float64 calls the C library."""

import math
from collections.abc import Sequence

from reinforge.capture.kernels.language import FLOAT32, INT32, Value, where

# ln 2 is split in two parts. The first has so few bits that its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
# Adding this rounds a float32 to an integer and leaves that integer in the low bits.
_ROUNDER = 1.5 * 2**23
_ROUNDER_BITS = 0x4B400000
_SQRT_HALF_BITS = 0x3F3504F3
# A minimax fit of tanh(x) / x by two polynomials in x * x, up to where tanh rounds to 1. Its relative error is 2e-8.
_TANH_SATURATES = 9.02
_TANH_NUMERATOR = 1.0, 0.133826867, 0.0034974576, 2.063582e-05, 1.33842866e-08
_TANH_DENOMINATOR = 1.0, 0.467160076, 0.0258843601, 0.000328851718, 7.79024731e-07


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.muladd(x, coefficient)
    return total


def _power_of_two(exponent: Value) -> Value:
    return ((exponent + 127) << 23).convert("bitcast", FLOAT32)


def _split_exp(x: Value) -> tuple[Value, Value]:
    """Returns the integer n and the small p for which exp(x) = 2**n * (1 + p)."""
    shifted = x.muladd(1 / math.log(2), _ROUNDER)
    n = shifted - _ROUNDER
    rest = n.muladd(-_LN2_LOW, n.muladd(-_LN2_HIGH, x))
    series = _polynomial(rest, [1 / math.factorial(order) for order in range(2, 8)])
    return shifted.convert("bitcast", INT32) - _ROUNDER_BITS, (rest * rest).muladd(series, rest)


def exp(x: Value) -> Value:
    if x.element != FLOAT32:
        return x.libm("exp")
    # Masked logits are common, and letting them underflow is slow on some processors.
    vanishes = x < -104
    n, p = _split_exp(where(vanishes, 0, x.at_most(89)))
    half = n.apply("ashr", n.like(1).raw)
    return where(vanishes, 0, (p + 1) * _power_of_two(half) * _power_of_two(n - half))


def expm1(x: Value) -> Value:
    if x.element != FLOAT32:
        return x.libm("expm1")
    n, p = _split_exp(x.at_least(-20).at_most(89))
    half_scale = _power_of_two(n - 1)
    return half_scale.muladd(p, half_scale - 0.5) * 2


def tanh(x: Value) -> Value:
    if x.element != FLOAT32:
        return x.libm("tanh")
    x = x.at_least(-_TANH_SATURATES).at_most(_TANH_SATURATES)
    square = x * x
    ratio = x * _polynomial(square, _TANH_NUMERATOR) / _polynomial(square, _TANH_DENOMINATOR)
    return ratio.at_least(-1).at_most(1)


def sigmoid(x: Value) -> Value:
    if x.element != FLOAT32:
        return 1 / (1 + exp(-x))
    vanishes = x < -88
    n, p = _split_exp(where(vanishes, 0, -x.at_most(20)))
    scale = _power_of_two(n)
    return where(vanishes, 0, 1 / scale.muladd(p, scale + 1))


def log(x: Value) -> Value:
    if x.element != FLOAT32:
        return x.libm("log")
    subnormal = x < 2.0**-126
    bits = where(subnormal, x * 2.0**23, x).convert("bitcast", INT32) - _SQRT_HALF_BITS
    exponent = bits.apply("ashr", bits.like(23).raw).convert("sitofp", FLOAT32) - where(subnormal, x.like(23), 0)
    mantissa = ((bits & 0x7FFFFF) + _SQRT_HALF_BITS).convert("bitcast", FLOAT32)
    # log(m) = 2 atanh((m - 1) / (m + 1)), which converges fast for m between sqrt(1/2) and sqrt(2).
    ratio = (mantissa - 1) / (mantissa + 1)
    series = ratio * _polynomial(ratio * ratio, [2 / order for order in (1, 3, 5, 7, 9)])
    result = exponent.muladd(_LN2_HIGH, exponent.muladd(_LN2_LOW, series))
    special = where(x.equals(0), -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), result, special)


def log1p(x: Value) -> Value:
    if x.element != FLOAT32:
        return x.libm("log1p")
    # The quotient undoes the rounding of 1 + x.
    rounded = x + 1
    return where(rounded.equals(1) | x.equals(math.inf), x, log(rounded) * (x / (rounded - 1)))


def half_wave(x: Value) -> Value:
    """Returns the sine of a float32 between -pi/2 and pi/2."""
    return x * _polynomial(x * x, [(-1) ** order / math.factorial(2 * order + 1) for order in range(7)])


def normal_cdf(x: Value) -> Value:
    """Returns the standard normal CDF. Float32 uses formula 7.1.26 of Abramowitz and Stegun, accurate to 1e-7."""
    scaled = x * math.sqrt(0.5)
    if x.element != FLOAT32:
        return 0.5 * (1 + scaled.libm("erf"))
    t = 1 / abs(scaled).muladd(0.3275911, 1)
    series = _polynomial(t, [0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429])
    tail = 0.5 * t * series * exp(-scaled * scaled)
    return where(x < 0, tail, 1 - tail)


def maximum(a: Value, b: Value) -> Value:
    """Returns the larger value, or NaN if either is NaN."""
    return where(a.is_nan(), a, where(a > b, a, b))


def minimum(a: Value, b: Value) -> Value:
    """Returns the smaller value, or NaN if either is NaN."""
    return where(a.is_nan(), a, where(a < b, a, b))
