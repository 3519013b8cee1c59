"""Lets several processes share a tape's batch. Each replays the whole tape, and uses only its own rows."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from reinforge.capture.encoding import encode
from reinforge.capture.kernels.frame import HEADER_WORDS, OPERAND_WORDS
from reinforge.capture.operands import Instruction, Operand, operands_of
from reinforge.capture.portable import PortableTape, View
from reinforge.capture.scratch import assign_slots, buffer_sizes

# `_bytes_of` adds two axes to an operand's: one for an element's bytes, and one for the lowest and highest row.
_DEPTH_AXIS = -3
_BYTE_AXIS = -2
_NO_ROW = np.iinfo(np.int32).min


def _bytes_of(sources: NDArray[np.int32], x: Operand) -> NDArray[np.int32]:
    """Returns the entries for the bytes of an operand. An axis along which it repeats gets the size 1."""
    shape = [size if stride else min(size, 1) for size, stride in zip(x.shape, x.strides, strict=True)]
    strides = [stride * sources.strides[0] for stride in (*x.strides, 1)]
    return as_strided(sources[x.offset :], (*shape, x.dtype.itemsize, 2), (*strides, sources.strides[1]))


def _own_rows(x: Operand) -> NDArray[Any]:
    rows = np.arange(x.shape[0])
    return np.stack([-rows, rows], -1).reshape(-1, *[1] * x.ndim, 2)


def rows_are_independent(
    instructions: Sequence[Instruction], inputs: Sequence[Operand], outputs: Sequence[Operand], state: Sequence[Operand]
) -> bool:
    """Returns whether each row of the outputs depends on no other row of the inputs, and the state on none at all.

    Each byte is traced back to the lowest and the highest row that it can depend on. The lowest is stored negated, so
    that one maximum merges both.
    """
    written = [x for instruction in instructions for x in instruction.writes]
    if {x.buffer for x in written} & {x.buffer for x in inputs} or any(not x.ndim for x in outputs):
        return False
    all_read = [x for instruction in instructions for x in instruction.reads]
    sizes = buffer_sizes([*written, *all_read, *inputs, *outputs])
    traced = {x.buffer for x in (*written, *inputs, *outputs)}
    sources = {buffer: np.full((sizes[buffer], 2), _NO_ROW, np.int32) for buffer in traced}
    for x in inputs:
        _bytes_of(sources[x.buffer], x)[...] = _own_rows(x)
    for instruction in instructions:
        for target in instruction.writes:
            # A result can depend on the whole depth axis, and on any other axis that is summed into it.
            summed = (axis for axis in range(target.ndim - 1) if not target.strides[axis])
            merged = (*summed, _DEPTH_AXIS, _BYTE_AXIS)
            found = _bytes_of(sources[target.buffer], target)
            for x in instruction.reads:
                if x.buffer not in traced:
                    continue
                read = _bytes_of(sources[x.buffer], x).max(merged, keepdims=True, initial=_NO_ROW)
                np.maximum(found, read, out=found)
    if not all((_bytes_of(sources[x.buffer], x) <= _own_rows(x)).all() for x in outputs):
        return False
    return all((_bytes_of(sources[x.buffer], x) == _NO_ROW).all() for x in state)


def _view(x: Operand, start: int) -> View:
    return View(x.shape, torch.empty(0, dtype=x.dtype).numpy().dtype.str, start + x.offset, x.strides)


def make_portable(
    instructions: Sequence[Instruction],
    inputs: Sequence[Operand],
    outputs: Sequence[Operand],
    state: Sequence[Operand],
    contents: dict[int, NDArray[np.uint8]],
) -> PortableTape:
    """Lays a tape out in one block of memory. `contents` has the bytes of each buffer that outlasts a replay."""
    used = operands_of(*instructions)
    sizes = buffer_sizes([*used, *inputs, *outputs])
    lasting = [buffer for buffer in sizes if buffer in contents]
    *starts, end = accumulate((sizes[buffer] for buffer in lasting), initial=0)
    scratch = {buffer: size for buffer, size in sizes.items() if buffer not in contents}
    slots, size = assign_slots(instructions, [0] * len(instructions), scratch)
    offsets = dict(zip(lasting, starts, strict=True)) | {buffer: end + slot for buffer, slot in slots.items()}

    words: list[int] = []
    addresses = []
    kernels = []
    for instruction in instructions:
        encoded = encode(instruction, offsets)
        if not encoded:
            continue
        operands = len(instruction.writes) + len(instruction.reads)
        # An instruction with many axes is encoded as several, which all have the length that the first states.
        for start in range(len(words), len(words) + len(encoded), encoded[1] // 8):
            kernels.append((start, instruction.kernel))
            addresses += [start + HEADER_WORDS + index * OPERAND_WORDS for index in range(operands)]
        words += encoded
    return PortableTape(
        words=np.array(words, np.int64),
        addresses=np.array(addresses, np.int64),
        kernels=kernels,
        inputs=[_view(x, offsets[x.buffer]) for x in inputs],
        outputs=[_view(x, offsets[x.buffer]) for x in outputs],
        changed=[_view(x, offsets[x.buffer]) for x in state],
        size=end + size,
        contents=[(offsets[buffer], contents[buffer][: sizes[buffer]]) for buffer in lasting],
    )
