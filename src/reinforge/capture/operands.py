"""The building blocks of a tape: operands, native instructions and PyTorch calls."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Operand(NamedTuple):
    """A strided view of a numbered buffer, which stands for a tensor. Its offset and strides are in bytes."""

    buffer: int
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def dense(cls, buffer: int, dtype: torch.dtype, shape: Sequence[int]) -> "Operand":
        """Returns the row-major view of a whole buffer."""
        strides = []
        stride = dtype.itemsize
        for size in reversed(shape):
            strides.append(stride)
            stride *= size
        return cls(buffer, dtype, 0, tuple(shape), tuple(reversed(strides)))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def end(self) -> int:
        """The offset just past the last byte."""
        end = self.offset + self.dtype.itemsize
        for size, stride in zip(self.shape, self.strides, strict=True):
            if size == 0:
                return self.offset
            end += (size - 1) * stride
        return end

    def is_contiguous_along(self, axis: int) -> bool:
        return self.shape[axis] == 1 or self.strides[axis] == self.dtype.itemsize

    def has_layout_of(self, other: "Operand") -> bool:
        """Returns whether both have the same dtype, shape and strides, apart from the strides of axes of size 1."""
        if self.shape != other.shape or self.dtype != other.dtype:
            return False
        return all(size == 1 or a == b for size, a, b in zip(self.shape, self.strides, other.strides, strict=True))

    def view(self, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> "Operand":
        """Returns another view of the buffer, which starts `shift` bytes further on."""
        return Operand(self.buffer, self.dtype, self.offset + shift, tuple(shape), tuple(strides))

    def expand(self, shape: tuple[int, ...]) -> "Operand":
        """Broadcasts to a shape, by giving the stride 0 to new axes and to those of size 1."""
        if shape == self.shape:
            return self
        kept = (0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True))
        return self.view(shape, (*[0] * (len(shape) - self.ndim), *kept))

    def permute(self, axes: Sequence[int]) -> "Operand":
        """Reorders the axes. An axis that is left out is read at its first position."""
        return self.view([self.shape[axis] for axis in axes], [self.strides[axis] for axis in axes])

    def move_last(self, axis: int) -> "Operand":
        """Makes an axis the last one. A scalar gets one axis."""
        if not self.shape:
            return self.unsqueeze(0)
        axis %= self.ndim
        return self.permute([*range(axis), *range(axis + 1, self.ndim), axis])

    def unsqueeze(self, axis: int) -> "Operand":
        axis %= self.ndim + 1
        shape = self.shape
        strides = self.strides
        return self.view((*shape[:axis], 1, *shape[axis:]), (*strides[:axis], 0, *strides[axis:]))

    def narrow(self, axis: int, start: int, length: int, step: int = 1) -> "Operand":
        """Keeps `length` positions of an axis, `step` apart, from `start` on."""
        shape = list(self.shape)
        strides = list(self.strides)
        shape[axis] = length
        strides[axis] *= step
        return self.view(shape, strides, start * self.strides[axis])

    def select(self, axis: int, index: int) -> "Operand":
        """Keeps one position of an axis, and drops the axis."""
        others = [other for other in range(self.ndim) if other != axis % self.ndim]
        return self.narrow(axis, index, 1).permute(others)

    def tensor(self, storage: torch.UntypedStorage, start: int = 0) -> Tensor:
        """Returns this view as a tensor, given that its buffer begins `start` bytes into `storage`."""
        item = self.dtype.itemsize
        strides = [stride // item for stride in self.strides]
        return torch.empty(0, dtype=self.dtype).set_(storage, (start + self.offset) // item, self.shape, strides)


class Fused(NamedTuple):
    """Machine code that was compiled for a chain of instructions."""

    address: int
    nanoseconds: float
    """An estimate of its time for each element."""


class Instruction(NamedTuple):
    """One call of a native kernel. Its operands all have one shape, whose last axis is the kernel's depth."""

    kernel: str
    writes: tuple[Operand, ...]
    reads: tuple[Operand, ...]
    fused: Fused | None = None
    """The code that runs in the place of a kernel. The axes are then batch, rows, columns and a depth of 1."""

    @property
    def family(self) -> str:
        """The first word of the kernel's name, such as "matmul" or "copy"."""
        return self.kernel.partition("_")[0]


class Call(NamedTuple):
    """A PyTorch operation, as it was recorded. In `args` and `kwargs`, operands stand for tensors."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: tuple[Operand | None, ...]
    writes: tuple[Operand, ...]
    reads: tuple[Operand, ...]


Entry = Instruction | Call


def operands_of(*entries: Entry) -> list[Operand]:
    """Returns what the entries write and then read, entry by entry."""
    return [operand for entry in entries for operand in (*entry.writes, *entry.reads)]


def map_operands(value: Any, convert: Callable[[Operand], Any]) -> Any:
    """Converts every operand in an argument, however deeply it is nested."""
    if isinstance(value, Operand):
        return convert(value)
    if isinstance(value, list | tuple):
        return tuple(map_operands(item, convert) for item in value)
    if isinstance(value, dict):
        return {name: map_operands(item, convert) for name, item in value.items()}
    return value


def broadcast(shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    """Returns the shape to which these shapes broadcast. It does not check that they can."""
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if size != 1:
                result[axis] = size
    return tuple(result)


def coalesce(operands: Sequence[Operand], axes: Sequence[int]) -> list[tuple[int, tuple[int, ...]]]:
    """Merges axes into the fewest that visit the same elements.

    Each is returned as a size and one stride per operand, innermost first.
    """
    shape = operands[0].shape
    strides = list(zip(*(operand.strides for operand in operands), strict=True))
    merged: list[tuple[int, tuple[int, ...]]] = []
    for axis in sorted((axis for axis in axes if shape[axis] != 1), key=strides.__getitem__):
        if merged and strides[axis] == tuple(stride * merged[-1][0] for stride in merged[-1][1]):
            merged[-1] = (merged[-1][0] * shape[axis], merged[-1][1])
        else:
            merged.append((shape[axis], strides[axis]))
    return merged
