"""Finds the stores that would hit memory which is held in another core's cache.

Some processors fetch such memory back one cache line at a time. On Zen 4, evicting the lines first is up to eight times
as fast.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from reinforge.capture.kernels.processor import CACHE_LINE
from reinforge.capture.operands import Instruction, Operand, operands_of
from reinforge.capture.scratch import buffer_sizes

_FEWEST_LINES = 64
_NOBODY = -1
_SEVERAL = -2


def evictions(
    instructions: Sequence[Instruction], threads: Sequence[int], addresses: Mapping[int, int]
) -> list[list[tuple[int, int]]]:
    """Returns, for each instruction, the address and length of the memory that it writes while several
    threads hold it.
    """
    sizes = buffer_sizes(operands_of(*instructions))
    # Buffers that share a slot have one address. Sorting by size makes the largest of them win.
    holders = {}
    for buffer in sorted(sizes, key=sizes.__getitem__):
        holders[addresses[buffer]] = np.full(sizes[buffer] // CACHE_LINE, _NOBODY)

    def lines(operand: Operand) -> np.ndarray:
        return holders[addresses[operand.buffer]][operand.offset // CACHE_LINE : operand.end // CACHE_LINE]

    def follow(instruction: Instruction, thread: int) -> list[tuple[int, int]]:
        for held in map(lines, instruction.reads):
            held[:] = np.where((held == _NOBODY) | (held == thread), thread, _SEVERAL)
        found = []
        for operand in instruction.writes:
            held = lines(operand)
            shared = np.flatnonzero(held == _SEVERAL)
            if len(shared) >= _FEWEST_LINES:
                start = addresses[operand.buffer] + operand.offset + int(shared[0]) * CACHE_LINE
                found.append((start, int(shared[-1] + 1 - shared[0]) * CACHE_LINE))
            held[:] = thread
        return found

    # The second pass is the one that counts, since each run finds the caches as the previous run left them.
    for instruction, thread in zip(instructions, threads, strict=True):
        follow(instruction, thread)
    return list(map(follow, instructions, threads))
