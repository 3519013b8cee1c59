"""Places a tape's temporary buffers in scratch memory, reusing the space of those that are no longer needed."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from reinforge.capture.kernels.processor import CACHE_LINE
from reinforge.capture.lowering.builder import is_elementwise
from reinforge.capture.operands import Entry, Instruction, Operand


def buffer_sizes(operands: Iterable[Operand]) -> dict[int, int]:
    """Returns the bytes that each buffer needs, rounded up to whole cache lines."""
    sizes: dict[int, int] = {}
    for operand in operands:
        # The spare line keeps buffers whose sizes are powers of two from competing for the same cache sets.
        size = (operand.end + 2 * CACHE_LINE - 1) // CACHE_LINE * CACHE_LINE
        sizes[operand.buffer] = max(size, sizes.get(operand.buffer, 0))
    return sizes


def assign_slots(
    entries: Sequence[Entry], threads: Sequence[int], sizes: Mapping[int, int]
) -> tuple[dict[int, int], int]:
    """Returns an offset for each buffer in `sizes`, and the total number of bytes needed.

    A buffer takes the slot that its thread freed last, which is the likeliest to be in that core's cache.
    """
    last_use = {x.buffer: index for index, entry in enumerate(entries) for x in (*entry.reads, *entry.writes)}
    free: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
    offsets: dict[int, int] = {}
    total = 0
    for index, (entry, thread) in enumerate(zip(entries, threads, strict=True)):
        used = dict.fromkeys(operand.buffer for operand in (*entry.reads, *entry.writes))
        buffers = [buffer for buffer in used if buffer in sizes]
        dying = [buffer for buffer in buffers if last_use[buffer] == index]
        for buffer in buffers:
            if buffer in offsets:
                continue
            same_size = (other for other in dying if other in offsets and sizes[other] == sizes[buffer])
            donor = next((other for other in same_size if _may_overwrite(entry, buffer, other)), None)
            if donor is not None:
                dying.remove(donor)
                offsets[buffer] = offsets[donor]
            elif free[thread, sizes[buffer]]:
                offsets[buffer] = free[thread, sizes[buffer]].pop()
            else:
                offsets[buffer] = total
                total += sizes[buffer]
        for buffer in dying:
            free[thread, sizes[buffer]].append(offsets[buffer])
    return offsets, total


def _may_overwrite(entry: Entry, buffer: int, donor: int) -> bool:
    """Returns whether each element of `donor` is read only to compute the same element of `buffer`."""
    if not isinstance(entry, Instruction) or not is_elementwise(entry):
        return False
    (target,) = entry.writes
    reads = (read for read in entry.reads if read.buffer == donor)
    return target.buffer == buffer and all(
        read.offset == target.offset and read.has_layout_of(target) for read in reads
    )
