"""The float32 matrix product, out = initial + left @ right.

`left` and `right` may have any strides; the rows of `out` and `initial` are contiguous. Every element is one
chain of multiply-adds in depth order, so the result does not depend on tiling, alignment or threads.
"""

from typing import Any

from llvmlite import ir

from reinforge.capture.kernels.frame import Array, kernel
from reinforge.capture.kernels.language import FLOAT32, INT32, INT64, POINTER, Function, Value, Variable, call, where

# A tile of 6 x 16 sums fills twelve of AVX2's sixteen registers. A panel of `right` stays in the first-level
# cache, and a block of `left` in the second.
_TILE_HEIGHTS = (6, 4, 2, 1)
_WIDE, _NARROW = 16, 8
_PANEL_DEPTH, _BLOCK_ROWS = 256, 288
_PANEL_STRIDE = 4 * _WIDE
_VECTOR = ir.VectorType(FLOAT32, _NARROW)


def define(module: Any) -> None:
    _define_pack(module)
    for width in (_WIDE, _NARROW):
        _define_tiles(module, width)
    with kernel(module, "matmul_float32", 4) as frame:
        code, (out, initial, left, right) = frame.code, frame.arrays
        panel = code.scratch(_PANEL_DEPTH * _PANEL_STRIDE)
        with code.loop(frame.depth, 0, _PANEL_DEPTH) as first, code.loop(frame.rows, 0, _BLOCK_ROWS) as row:
            depth, rows = (frame.depth - first).at_most(_PANEL_DEPTH), (frame.rows - row).at_most(_BLOCK_ROWS)
            start = Array(*(where(first.equals(0), *pair) for pair in zip(initial, out, strict=True)))
            wide_end = frame.columns & -_WIDE
            for width, begin, end in ((_WIDE, wide_end.like(0), wide_end), (_NARROW, wide_end, frame.columns)):
                with code.loop(end, begin, width) as column:
                    columns, source = (end - column).at_most(width), right.at(0, column, first)
                    in_place = right.column_stride.equals(4) & columns.equals(width)
                    in_place &= (rows <= 24) | (right.depth_stride * depth <= 16384)
                    with code.when(~in_place):
                        for half in range(0, width, _NARROW):
                            half_source, strides = source + right.column_stride * half, right[2:]
                            code.call("pack", panel + 4 * half, half_source, *strides, columns - half, depth)
                    code.call(
                        f"tiles_{width}",
                        *(out.at(row, column), out.row_stride, start.at(row, column), start.row_stride),
                        *(left.at(row, 0, first), left.row_stride, left.depth_stride),
                        *(where(in_place, source, panel), where(in_place, right.depth_stride, _PANEL_STRIDE)),
                        *(rows, columns, depth),
                    )


def _first_lanes(count: Value) -> Value:
    lanes = Value(count.builder, ir.VectorType(INT32, _NARROW)(list(range(_NARROW))))
    return lanes < count.convert("trunc", INT32).splat(_NARROW)


def _load_lanes(address: Value, mask: Value) -> Value:
    alignment, zeros = Value(address.builder, INT32(4)), Value(address.builder, _VECTOR(None))
    return call("llvm.masked.load.v8f32.p0", _VECTOR, address, alignment, mask, zeros)


def _store_lanes(address: Value, value: Value, mask: Value) -> None:
    call("llvm.masked.store.v8f32.p0", ir.VoidType(), value, address, Value(address.builder, INT32(4)), mask)


def _define_pack(module: Any) -> None:
    """Copy up to eight columns of `right` into a panel, padded with zeros."""
    with Function(module, "pack", [POINTER, POINTER, INT64, INT64, INT64, INT64]) as code:
        panel, source, column_stride, depth_stride, columns, depth = code.arguments
        with code.when(column_stride.equals(4)):
            mask = _first_lanes(columns)
            with code.loop(depth) as step:
                (panel + step * _PANEL_STRIDE).store(_load_lanes(source + step * depth_stride, mask))
            code.builder.ret_void()
        transposed = where(depth_stride.equals(4) & (columns >= _NARROW), depth & -4, 0)
        with code.loop(transposed, 0, 4) as step:
            quads = [(source + column_stride * column + step * 4).load("float32", 4) for column in range(_NARROW)]
            a, b, c, d = (quads[column].shuffle(range(8), quads[column + 4]) for column in range(4))
            for pair, lanes in enumerate(([0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15])):
                upper, lower = a.shuffle(lanes, b), c.shuffle(lanes, d)
                for member, picks in enumerate(([0, 1, 8, 9, 4, 5, 12, 13], [2, 3, 10, 11, 6, 7, 14, 15])):
                    (panel + (step + (2 * pair + member)) * _PANEL_STRIDE).store(upper.shuffle(picks, lower))
        with code.loop(depth, transposed) as step:
            (panel + step * _PANEL_STRIDE).store(code.constant(0, "float32", _NARROW))
        with code.loop(columns.at_most(_NARROW)) as column, code.loop(depth, transposed) as step:
            value = (source + column * column_stride + step * depth_stride).load("float32")
            (panel + step * _PANEL_STRIDE + column * 4).store(value)


def _define_tiles(module: Any, width: int) -> None:
    """Multiply a block of `left` by one panel. Only a narrow panel may have fewer columns than its width."""
    parameters = [POINTER, INT64, POINTER, INT64, POINTER, INT64, INT64, POINTER, INT64, INT64, INT64, INT64]
    with Function(module, f"tiles_{width}", parameters) as code:
        out, out_stride, start, start_stride, left, row_stride, depth_stride = code.arguments[:7]
        panel, panel_stride, rows, columns, depth = code.arguments[7:]
        mask, done = _first_lanes(columns), rows.like(0)
        for height in _TILE_HEIGHTS:
            end = done + (rows - done) / height * height
            if height == 6:  # Two tiles of four rows keep the processor busier than one of six and one of two.
                end = where((rows - end).equals(2) & (end > 0), end - 6, end)
            with code.loop(end, done, height) as row:
                starts = [start + (row + line) * start_stride for line in range(height)]
                sums = [
                    Variable(address.load("float32", width) if width == _WIDE else _load_lanes(address, mask))
                    for address in starts
                ]
                with code.loop(depth) as step:
                    factors = (panel + step * panel_stride).load("float32", width)
                    corner = left + row * row_stride + step * depth_stride
                    for line, total in enumerate(sums):
                        factor = (corner + row_stride * line).load("float32").splat(width)
                        total.set(factor.muladd(factors, total.get()))
                for line, total in enumerate(sums):
                    address = out + (row + line) * out_stride
                    if width == _WIDE:
                        address.store(total.get())
                    else:
                        _store_lanes(address, total.get(), mask)
            done = end
