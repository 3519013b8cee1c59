"""The layout of an instruction, as kernels read it.

An instruction is a run of 64-bit words: the kernel's address, the instruction's length in bytes, the sizes of
its four axes (batch, rows, columns, depth), and for each operand an address and a stride in bytes per axis.
Outputs come first. Depth is the axis that a kernel sums over, sorts or indexes.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from reinforge.capture.kernels.language import POINTER, Function, Number, Value

HEADER_WORDS = 6
OPERAND_WORDS = 5


def word(address: Value, index: int) -> Value:
    """Loads the 64-bit integer that lies `index` words after an address."""
    return (address + 8 * index).load("int64")


def pointer(address: Value, index: int) -> Value:
    """Loads the address that lies `index` words after an address."""
    return word(address, index).apply("inttoptr", POINTER)


class Array(NamedTuple):
    """An operand as a kernel sees it: an address, and a stride in bytes for each axis."""

    address: Value
    row_stride: Value
    column_stride: Value
    depth_stride: Value

    def at(self, row: Number = 0, column: Number = 0, depth: Number = 0) -> Value:
        """Returns the address of an element."""
        return self.address + self.row_stride * row + self.column_stride * column + self.depth_stride * depth


class Frame(NamedTuple):
    """A kernel's view of one batch entry of its instruction. A kernel stops the tape by storing 1 at `failed`."""

    code: Function
    rows: Value
    columns: Value
    depth: Value
    arrays: list[Array]
    failed: Value
    appendix: Value
    """The address of the words that follow the operands."""

    @contextmanager
    def cells(self) -> Iterator[tuple[Value, Value]]:
        """Runs the body for each row and column."""
        with self.code.loop(self.rows) as row, self.code.loop(self.columns) as column:
            yield row, column


@contextmanager
def kernel(module: Any, name: str, operands: int) -> Iterator[Frame]:
    """Defines a kernel whose body runs once for each batch entry."""
    with Function(module, name, [POINTER, POINTER]) as code:
        instruction, failed = code.arguments
        with code.loop(word(instruction, 2)) as entry:
            arrays = []
            end = HEADER_WORDS + operands * OPERAND_WORDS
            for start in range(HEADER_WORDS, end, OPERAND_WORDS):
                batch_stride, *strides = (word(instruction, start + axis) for axis in range(1, OPERAND_WORDS))
                arrays.append(Array(pointer(instruction, start) + batch_stride * entry, *strides))
            rows, columns, depth = (word(instruction, index) for index in (3, 4, 5))
            yield Frame(code, rows, columns, depth, arrays, failed, instruction + 8 * end)
