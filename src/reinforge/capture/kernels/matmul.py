"""The float32 matrix product, out = initial + left @ right.

`left` and `right` may have any strides; the rows of `out` and `initial` are contiguous. Every element is one
chain of multiply-adds in depth order, so the result does not depend on tiling, alignment or threads.

"convolve" is the same product where `left` is a view of overlapping patches, which two strides cannot describe. Its
instruction ends with two tables: the offset of each row of `left`, and of each step in depth.

A product can apply an activation, or its backward pass, to its sums while they are still in registers. The backward
pass reads a fifth operand, the activation's saved values, which are laid out like `out`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir

from reinforge.capture.kernels.formulas import FORMULAS
from reinforge.capture.kernels.frame import Array, kernel
from reinforge.capture.kernels.language import FLOAT32, INT32, INT64, POINTER, Function, Value, Variable, call, where
from reinforge.capture.kernels.processor import has

# Tiles are given as width: height. The widest fills three quarters of the vector registers with sums. A panel of
# `right` stays in the first-level cache, and a block of `left` in the second.
NEON_TILES = {16: 6, 8: 8}
if has("avx512f"):
    _TILES = {64: 6, 32: 8, 16: 8, 8: 8}
    _PANEL_DEPTH = 128
elif has("neon"):
    _TILES = NEON_TILES
    _PANEL_DEPTH = 256
else:
    _TILES = {16: 6, 8: 6}
    _PANEL_DEPTH = 256
_NARROW = 8
PANEL_WIDTH = max(_TILES)
_BLOCK_ROWS = 288
# A band of rows goes through the whole depth while it is cached: a batch of images is too large to fetch twice.
_BAND_ROWS = 2 * _BLOCK_ROWS
ACTIVATIONS: dict[str, Callable[[Value, Callable[[], Value]], Value]] = {
    "relu": lambda x, saved: FORMULAS["relu"].compute(x),
    "threshold_backward": lambda grad, saved: FORMULAS["threshold_backward"].compute(grad, saved(), 0),
    "tanh_backward": lambda grad, saved: FORMULAS["tanh_backward"].compute(grad, saved()),
}
"""The formulas that a product can end with. The threshold is 0, as in the backward pass of a ReLU."""
_VECTOR = ir.VectorType(FLOAT32, _NARROW)


def define(module: Any) -> None:
    """Adds the kernels "matmul" and "convolve", and the functions that they call, to an LLVM module."""
    _define_pack(module)
    for name, has_tables in (("matmul", False), ("convolve", True)):
        for width in _TILES:
            _define_tiles(module, f"tiles_{name}_{width}", width, has_tables)
        for activation in (None, *ACTIVATIONS):
            _define_product(module, name, has_tables, activation)


def _define_product(module: Any, name: str, has_tables: bool, activation: str | None) -> None:
    title = f"{name}_{activation}" if activation else name
    reads_saved = activation is not None and activation.endswith("_backward")
    with kernel(module, f"{title}_float32", 4 + reads_saved) as frame:
        code = frame.code
        out, initial, left, right, saved, *_ = *frame.arrays, frame.arrays[0]
        number = code.constant([None, *ACTIVATIONS].index(activation))
        panel = code.scratch(4 * _PANEL_DEPTH * PANEL_WIDTH)
        with (
            code.loop(frame.rows, 0, _BAND_ROWS) as band,
            code.loop(frame.depth, 0, _PANEL_DEPTH) as first,
            code.loop(frame.rows.at_most(band + _BAND_ROWS), band, _BLOCK_ROWS) as row,
        ):
            depth = (frame.depth - first).at_most(_PANEL_DEPTH)
            rows = (frame.rows - row).at_most(_BLOCK_ROWS)
            start = Array(*(where(first.equals(0), *pair) for pair in zip(initial, out, strict=True)))
            if has_tables:
                block = left.address, frame.appendix + 8 * row, frame.appendix + 8 * (frame.rows + first)
            else:
                block = left.at(row, 0, first), left.row_stride, left.depth_stride
            end = frame.columns.like(0)
            for width in _TILES:
                begin = end
                if width == _NARROW:
                    end = frame.columns
                else:
                    end = frame.columns & -width
                stride = end.like(4 * width)
                with code.loop(end, begin, width) as column:
                    columns = (end - column).at_most(width)
                    source = right.at(0, column, first)
                    in_place = right.column_stride.equals(4) & columns.equals(width)
                    in_place &= (rows <= 24) | (right.depth_stride * depth <= 16384)
                    with code.when(~in_place):
                        for half in range(0, width, _NARROW):
                            half_source = source + right.column_stride * half
                            strides = right[2:]
                            code.call("pack", panel + 4 * half, stride, half_source, *strides, columns - half, depth)
                    code.call(
                        f"tiles_{name}_{width}",
                        *(out.at(row, column), out.row_stride, start.at(row, column), start.row_stride),
                        *block,
                        *(where(in_place, source, panel), where(in_place, right.depth_stride, stride)),
                        *(rows, columns, depth),
                        *(where((first + depth).equals(frame.depth), number, 0), saved.at(row, column)),
                    )


def _first_lanes(count: Value) -> Value:
    lanes = Value(count.builder, ir.VectorType(INT32, _NARROW)(list(range(_NARROW))))
    return lanes < count.convert("trunc", INT32).splat(_NARROW)


def _load_lanes(address: Value, mask: Value) -> Value:
    alignment = Value(address.builder, INT32(4))
    zeros = Value(address.builder, _VECTOR(None))
    return call("llvm.masked.load.v8f32.p0", _VECTOR, address, alignment, mask, zeros)


def _store_lanes(address: Value, value: Value, mask: Value) -> None:
    call("llvm.masked.store.v8f32.p0", ir.VoidType(), value, address, Value(address.builder, INT32(4)), mask)


def _define_pack(module: Any) -> None:
    """Defines the function that copies up to eight columns of `right` into a panel, padded with zeros."""
    with Function(module, "pack", [POINTER, INT64, POINTER, INT64, INT64, INT64, INT64]) as code:
        panel, stride, source, column_stride, depth_stride, columns, depth = code.arguments
        with code.when(column_stride.equals(4)):
            mask = _first_lanes(columns)
            with code.loop(depth) as step:
                (panel + step * stride).store(_load_lanes(source + step * depth_stride, mask))
            code.builder.ret_void()
        transposed = where(depth_stride.equals(4) & (columns >= _NARROW), depth & -4, 0)
        with code.loop(transposed, 0, 4) as step:
            quads = [(source + column_stride * column + step * 4).load("float32", 4) for column in range(_NARROW)]
            a, b, c, d = (quads[column].shuffle(range(8), quads[column + 4]) for column in range(4))
            for pair, lanes in enumerate(([0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15])):
                upper = a.shuffle(lanes, b)
                lower = c.shuffle(lanes, d)
                for member, picks in enumerate(([0, 1, 8, 9, 4, 5, 12, 13], [2, 3, 10, 11, 6, 7, 14, 15])):
                    (panel + (step + (2 * pair + member)) * stride).store(upper.shuffle(picks, lower))
        with code.loop(depth, transposed) as step:
            (panel + step * stride).store(code.constant(0, "float32", _NARROW))
        with code.loop(columns.at_most(_NARROW)) as column, code.loop(depth, transposed) as step:
            value = (source + column * column_stride + step * depth_stride).load("float32")
            (panel + step * stride + column * 4).store(value)


def _define_tiles(module: Any, name: str, width: int, has_tables: bool) -> None:
    """Defines the product of a block of `left` and one panel.

    Only a narrow panel may have fewer columns than its width.
    """
    axis = POINTER if has_tables else INT64
    parameters = [POINTER, INT64, POINTER, INT64, POINTER, axis, axis, POINTER, INT64, INT64, INT64, INT64]
    parameters += [INT64, POINTER]

    def offset(along: Value, index: Value) -> Value:
        if has_tables:
            return (along + 8 * index).load("int64")
        return along * index

    with Function(module, name, parameters) as code:
        out, out_stride, start, start_stride, left, along_rows, along_depth = code.arguments[:7]
        panel, panel_stride, rows, columns, depth, activation, saved = code.arguments[7:]
        mask = _first_lanes(columns)

        def load(address: Value) -> Value:
            return address.load("float32", width) if width > _NARROW else _load_lanes(address, mask)

        done = rows.like(0)
        for height in (_TILES[width], 4, 2, 1):
            end = done + (rows - done) / height * height
            if height == 6:  # Two tiles of four rows keep the processor busier than one of six and one of two.
                end = where((rows - end).equals(2) & (end > 0), end - 6, end)
            with code.loop(end, done, height) as row:
                starts = [start + (row + line) * start_stride for line in range(height)]
                sums = [Variable(load(address)) for address in starts]
                lines = [left + offset(along_rows, row + line) for line in range(height)]
                with code.loop(depth) as step:
                    factors = (panel + step * panel_stride).load("float32", width)
                    shift = offset(along_depth, step)
                    for address, total in zip(lines, sums, strict=True):
                        factor = (address + shift).load("float32").splat(width)
                        total.set(factor.muladd(factors, total.get()))
                for number, activate in enumerate(ACTIVATIONS.values(), 1):
                    with code.when(activation.equals(number)):
                        for line, total in enumerate(sums):
                            total.set(activate(total.get(), partial(load, saved + (row + line) * out_stride)))
                for line, total in enumerate(sums):
                    address = out + (row + line) * out_stride
                    if width > _NARROW:
                        address.store(total.get())
                    else:
                        _store_lanes(address, total.get(), mask)
            done = end
