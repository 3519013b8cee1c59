"""Chooses an instruction's loops, and encodes it as the 64-bit words that its kernel reads."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from reinforge.capture.kernels.frame import HEADER_WORDS, OPERAND_WORDS
from reinforge.capture.kernels.library import address_of
from reinforge.capture.operands import Instruction, Operand, coalesce, operands_of

Axis = tuple[int, tuple[int, ...]]
_VECTOR_WIDTH = 8


def is_vectorisable(axis: Axis, operands: Sequence[Operand]) -> bool:
    """Returns whether a loop along this axis is long enough for vectors, and each operand dense or broadcast."""
    size, strides = axis
    fits = (stride in (0, operand.dtype.itemsize) for stride, operand in zip(strides, operands, strict=True))
    return size >= _VECTOR_WIDTH and strides[0] != 0 and all(fits)


def _unmerged_axes(operands: Sequence[Operand]) -> list[Axis]:
    """Returns each axis other than depth as it is, the last one first."""
    shape = operands[0].shape
    return [(shape[axis], tuple(x.strides[axis] for x in operands)) for axis in reversed(range(len(shape) - 1))]


def loops_of(instruction: Instruction) -> list[Axis]:
    """Returns the axes other than depth, innermost first: columns, rows, batch, and any further ones."""
    operands = operands_of(instruction)
    shape = operands[0].shape
    if instruction.fused or instruction.family == "matmul":
        axes = _unmerged_axes(operands)
    else:
        axes = coalesce(operands, range(len(shape) - 1))
        # A scatter keeps the order of its indices, so that the last of several writes to one place wins.
        if instruction.kernel.startswith("scatter"):
            repeats = [axis for axis in range(len(shape) - 1) if operands[0].strides[axis] == 0 and shape[axis] > 1]
            if len(repeats) > 1:
                axes = _unmerged_axes(operands)
        elif len(axes) > 1:
            axes.sort(key=lambda axis: (not is_vectorisable(axis, operands), -min(axis[0], _VECTOR_WIDTH)))
    return axes + [(1, (0,) * len(operands))] * (3 - len(axes))


def encode(instruction: Instruction, addresses: Mapping[int, int]) -> list[int]:
    """Returns the words of a native instruction.

    A kernel loops over three axes. If there are more, the instruction is repeated for each position along them.
    """
    if instruction.family == "convolve":
        return _encode_convolution(instruction, addresses)
    operands = operands_of(instruction)
    columns, rows, batch, *outer = loops_of(instruction)
    length = 8 * (HEADER_WORDS + OPERAND_WORDS * len(operands))
    kernel = instruction.fused.address if instruction.fused else address_of(instruction.kernel)
    words = []
    for position in itertools.product(*(range(size) for size, _ in reversed(outer))):
        words += [kernel, length, batch[0], rows[0], columns[0], operands[0].shape[-1]]
        for index, operand in enumerate(operands):
            address = addresses[operand.buffer] + operand.offset
            for step, (_, strides) in zip(position, reversed(outer), strict=True):
                address += step * strides[index]
            words += [address, batch[1][index], rows[1][index], columns[1][index], operand.strides[-1]]
    return words


def _encode_convolution(instruction: Instruction, addresses: Mapping[int, int]) -> list[int]:
    """Encodes a convolution as a matrix product with tables of offsets.

    The last axis but one gives the columns. Of the others, those along which the output moves give the rows, and the
    rest give the depth.
    """
    operands = operands_of(instruction)
    out, _, patches, *_ = operands
    axes = [axis for axis in range(out.ndim) if axis != out.ndim - 2 and out.shape[axis] > 1]
    tables = []
    strides = []
    row_axes = [axis for axis in axes if out.strides[axis]]
    depth_axes = [axis for axis in axes if not out.strides[axis]]
    for group in (row_axes, depth_axes):
        table = np.zeros(1, np.int64)
        for axis in group:
            table = np.add.outer(table, np.arange(out.shape[axis]) * patches.strides[axis]).ravel()
        tables.append(table.tolist())
        # The other operands are dense, so the innermost stride serves the whole group.
        strides.append([x.strides[group[-1]] if group else 0 for x in operands])
    rows, depth = map(len, tables)
    length = 8 * (HEADER_WORDS + OPERAND_WORDS * len(operands) + rows + depth)
    words = [address_of(instruction.kernel), length, 1, rows, out.shape[-2], depth]
    for x, row_stride, depth_stride in zip(operands, *strides, strict=True):
        words += [addresses[x.buffer] + x.offset, 0, row_stride, x.strides[-2], depth_stride]
    return [*words, *tables[0], *tables[1]]
