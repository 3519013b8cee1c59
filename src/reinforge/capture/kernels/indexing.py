"""Kernels that read or write at an index along the depth axis. An index out of range stops the tape."""

from typing import Any

from reinforge.capture.kernels.formulas import NUMBERS
from reinforge.capture.kernels.frame import Array, Frame, kernel
from reinforge.capture.kernels.interpreter import BAD_INDEX
from reinforge.capture.kernels.language import Number, Value

# Moving an element needs only its size, so one integer type serves all dtypes of that size.
_CARRIERS = {1: "int8", 2: "int16", 4: "int32", 8: "int64"}


def define(module: Any) -> None:
    """Adds the gather and scatter kernels to an LLVM module."""
    for size, dtype in _CARRIERS.items():
        _define_gather(module, size, dtype)
        _define_scatter(module, f"scatter_{size}", dtype, accumulate=False)
    for dtype in NUMBERS:
        _define_scatter(module, f"scatter_add_{dtype}", dtype, accumulate=True)


def _checked_index(frame: Frame, indices: Array, row: Value, column: Number) -> Value:
    index = indices.at(row, column).load("int64")
    with frame.code.when((index < 0) | (index >= frame.depth)):
        frame.failed.store(frame.code.constant(BAD_INDEX))
        frame.code.builder.ret_void()
    return index


def _define_gather(module: Any, size: int, dtype: str) -> None:
    with kernel(module, f"gather_{size}", 3) as frame:
        code = frame.code
        out, source, indices = frame.arrays
        whole_rows = indices.column_stride.equals(0) & out.column_stride.equals(size)
        whole_rows &= source.column_stride.equals(size)
        with code.when(whole_rows), code.loop(frame.rows) as row:
            index = _checked_index(frame, indices, row, 0)
            for column, width in code.cascade(frame.columns, (32 // size, 1)):
                out.at(row, column).store(source.at(row, column, index).load(dtype, width))
        with code.when(~whole_rows), frame.cells() as (row, column):
            index = _checked_index(frame, indices, row, column)
            out.at(row, column).store(source.at(row, column, index).load(dtype))


def _define_scatter(module: Any, name: str, dtype: str, *, accumulate: bool) -> None:
    with kernel(module, name, 3) as frame, frame.cells() as (row, column):
        out, source, indices = frame.arrays
        target = out.at(row, column, _checked_index(frame, indices, row, column))
        value = source.at(row, column).load(dtype)
        if accumulate:
            value = target.load(dtype) + value
        target.store(value)
