"""Kernels that walk the depth axis: sums, extremes, running sums and sorting."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from reinforge.capture.kernels.formulas import NUMBERS
from reinforge.capture.kernels.frame import kernel
from reinforge.capture.kernels.functions import maximum, minimum
from reinforge.capture.kernels.language import ELEMENTS, SIZES, Function, Value, Variable, where

SHORT_DEPTH = 8
"""Along a depth below this, a reduction takes the elements one by one."""

REDUCTIONS: dict[str, Callable[[Value, Value], Value]] = {
    "sum": Value.__add__,
    "dot": Value.__add__,
    "amax": maximum,
    "amin": minimum,
}


def _identity(name: str, dtype: str) -> float:
    """Returns the value from which a reduction starts."""
    if name == "amax":
        return -(2**63) if dtype == "int64" else -math.inf
    if name == "amin":
        return 2**63 - 1 if dtype == "int64" else math.inf
    return 0


def _including(name: str, total: Value, first: Value, *second: Value) -> Value:
    if second:
        return first.muladd(second[0], total)
    return REDUCTIONS[name](total, first)


def reduced_in_order(code: Function, kernel_name: str, inputs: Sequence[Sequence[Value]]) -> Value:
    """Returns what a reduction's kernel gives for a short depth, from each input's values along it."""
    name, dtype = kernel_name.split("_")
    total = code.constant(_identity(name, dtype), dtype, inputs[0][0].width)
    for values in zip(*inputs, strict=True):
        total = _including(name, total, *values)
    return total


def define(module: Any) -> None:
    """Adds the kernels that walk the depth axis to an LLVM module, for each dtype."""
    for dtype in NUMBERS:
        for name in REDUCTIONS:
            _define_reduction(module, name, dtype)
        _define_search(module, "argmax", dtype, _above)
        _define_search(module, "argmin", dtype, lambda a, b: (a < b) | (a.is_nan() & ~b.is_nan()))
        _define_sort(module, "sort", dtype, _above)
        _define_sort(module, "sort_descending", dtype, lambda a, b: _above(b, a))
        _define_cumsum(module, dtype)


def _above(a: Value, b: Value) -> Value:
    """Returns whether `a` comes after `b` in PyTorch's order, where NaN is above every number."""
    return (a > b) | (a.is_nan() & ~b.is_nan())


def _define_reduction(module: Any, name: str, dtype: str) -> None:
    identity = _identity(name, dtype)
    combine = REDUCTIONS[name]
    inputs = 2 if name == "dot" else 1
    widths = (32, 8, 1) if dtype == "float32" else (8, 1)
    with kernel(module, f"{name}_{dtype}", 1 + inputs) as frame:
        code = frame.code
        out, *arrays = frame.arrays

        def include(total: Variable, row: Value, column: Value, depth: Value, width: int) -> None:
            values = (array.at(row, column, depth).load(dtype, width) for array in arrays)
            total.set(_including(name, total.get(), *values))

        # The order of a sum depends on the depth axis alone, so cutting an instruction in parts changes nothing.
        along_depth = frame.depth >= SHORT_DEPTH
        across_columns = out.column_stride.equals(SIZES[dtype])
        for array in arrays:
            along_depth &= array.depth_stride.equals(SIZES[dtype])
            across_columns &= array.column_stride.equals(SIZES[dtype])

        with code.when(along_depth), frame.cells() as (row, column):
            partial = code.constant(identity, dtype, widths[0])
            start = code.constant(0)
            for width in widths:
                while partial.width > width:
                    lanes = range(partial.width)
                    half = partial.width // 2
                    partial = combine(partial.shuffle(lanes[:half]), partial.shuffle(lanes[half:]))
                total = Variable(partial)
                stop = frame.depth & -width
                with code.loop(stop, start, width) as depth:
                    include(total, row, column, depth, width)
                partial = total.get()
                start = stop
            out.at(row, column).store(partial)

        with code.when(~along_depth), code.loop(frame.rows) as row:
            for column, width in code.cascade(frame.columns, widths, across_columns):
                total = Variable(code.constant(identity, dtype, width))
                with code.loop(frame.depth) as depth:
                    include(total, row, column, depth, width)
                out.at(row, column).store(total.get())


def _define_search(module: Any, name: str, dtype: str, beats: Callable[[Value, Value], Value]) -> None:
    with kernel(module, f"{name}_{dtype}", 2) as frame, frame.cells() as (row, column):
        out, source = frame.arrays
        best = Variable(source.at(row, column).load(dtype))
        position = Variable(frame.code.constant(0))
        with frame.code.loop(frame.depth, 1) as depth:
            candidate = source.at(row, column, depth).load(dtype)
            wins = beats(candidate, best.get())
            best.set(where(wins, candidate, best.get()))
            position.set(where(wins, depth, position.get()))
        out.at(row, column).store(position.get())


def _define_sort(module: Any, name: str, dtype: str, follows: Callable[[Value, Value], Value]) -> None:
    """Defines a stable insertion sort, which suits short axes."""
    with kernel(module, f"{name}_{dtype}", 3) as frame, frame.cells() as (row, column):
        code = frame.code
        values, indices, source = frame.arrays
        with code.loop(frame.depth) as depth:
            value = source.at(row, column, depth).load(dtype)
            gap = Variable(depth)
            with code.forever() as placed:
                place = gap.get()
                code.leave_if(place.equals(0), placed)
                previous = values.at(row, column, place - 1).load(dtype)
                code.leave_if(~follows(previous, value), placed)
                values.at(row, column, place).store(previous)
                indices.at(row, column, place).store(indices.at(row, column, place - 1).load("int64"))
                gap.set(place - 1)
            values.at(row, column, gap.get()).store(value)
            indices.at(row, column, gap.get()).store(depth)


def _define_cumsum(module: Any, dtype: str) -> None:
    # A float32 total is carried in float64, as PyTorch does.
    is_narrow = dtype == "float32"
    with kernel(module, f"cumsum_{dtype}", 2) as frame, frame.cells() as (row, column):
        out, source = frame.arrays
        total = Variable(frame.code.constant(0, "float64" if is_narrow else dtype))
        with frame.code.loop(frame.depth) as depth:
            value = source.at(row, column, depth).load(dtype)
            before = total.get()
            if is_narrow:
                value = value.convert("fpext", before.element)
            after = before + value
            total.set(after)
            out.at(row, column, depth).store(after.convert("fptrunc", ELEMENTS[dtype]) if is_narrow else after)
