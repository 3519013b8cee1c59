"""The kernels behind `Adam` and `Noise`."""

import math
from typing import Any

from llvmlite import ir

from reinforge.capture.kernels.frame import kernel
from reinforge.capture.kernels.functions import half_wave, log
from reinforge.capture.kernels.language import FLOAT32, INT32, INT64, Value, where

_GOLDEN_RATIO = 0x9E3779B97F4A7C15


def define(module: Any) -> None:
    """Adds the kernels of `Adam` and `Noise` to an LLVM module."""
    _define_adam(module)
    for distribution in ("uniform", "normal"):
        _define_noise(module, distribution)


def _define_adam(module: Any) -> None:
    with kernel(module, "adam_float32", 5) as frame:
        *arrays, coefficients = frame.arrays
        scalars = [coefficients.at(depth=index).load("float32") for index in range(6)]
        for column, width in frame.code.cascade(frame.columns, (8, 1)):
            clip, mean_rate, square_rate, step_size, correction, eps = (scalar.splat(width) for scalar in scalars)
            addresses = [array.address + column * 4 for array in arrays]
            weight, mean, square, gradient = (address.load("float32", width) for address in addresses)
            gradient = where(clip > 0, gradient * clip, 0)
            mean = mean_rate.muladd(gradient - mean, mean)
            square = square_rate.muladd(gradient * gradient - square, square)
            addresses[0].store(weight - step_size * mean / square.intrinsic("sqrt").muladd(correction, eps))
            # The moments of a dead unit would decay into subnormal numbers, which are slow.
            addresses[1].store(where(abs(mean) < 1e-30, 0, mean))
            addresses[2].store(where(square < 1e-34, 0, square))


def _mix(bits: Value) -> Value:
    """Applies the output function of SplitMix64 (Steele, Lea and Flood 2014)."""
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)


def _unit_interval(bits: Value, count: int) -> Value:
    return (bits.convert("trunc", INT32).convert("sitofp", FLOAT32) + 0.5) * 2.0**-count


def _define_noise(module: Any, distribution: str) -> None:
    """Defines a kernel that fills the depth axis of a contiguous output with noise, and advances the counter."""
    with kernel(module, f"noise_{distribution}", 3) as frame:
        out, counter_cell, seed_cell = frame.arrays
        seed = seed_cell.address.load("int64")
        counter = counter_cell.address.load("int64")
        key = _mix(seed + _GOLDEN_RATIO)
        for index, width in frame.code.cascade(frame.depth, (8, 1)):
            position = (counter + index).splat(width)
            if width > 1:
                position += Value(position.builder, ir.VectorType(INT64, width)(list(range(width))))
            # The seed enters twice, or the streams would be shifted copies of one sequence.
            bits = _mix(_mix(position * _GOLDEN_RATIO + key.splat(width)) ^ seed.splat(width))
            if distribution == "uniform":
                value = _unit_interval(bits >> 41, 23)
            else:  # The Box-Muller transform.
                radius = (-2 * log(_unit_interval(bits >> 33, 31))).intrinsic("sqrt")
                value = radius * half_wave(math.pi * (_unit_interval(bits & 0x7FFFFF, 23) - 0.5))
            (out.address + index * 4).store(value)
        counter_cell.address.store(counter + frame.depth)
