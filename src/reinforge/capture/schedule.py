"""Distributes a list of instructions over threads.

Large instructions are cut into parts, and each part goes to the thread that would finish it first. Independent networks
thus run side by side even when no single instruction is worth splitting.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from reinforge.capture.encoding import is_vectorisable, loops_of
from reinforge.capture.kernels.formulas import FORMULAS
from reinforge.capture.operands import Instruction, Operand

# Rough times in nanoseconds. They steer the schedule and never change a result.
_PER_ELEMENT = {"cheap": 0.1, "series": 0.4, "scalar": 8.0}
_PER_MULTIPLY_ADD = 0.022
_PER_INSTRUCTION = 20.0
_SMALLEST_SPAN = 1024
_SPANS_PER_THREAD = 8


class Strategy(NamedTuple):
    """What a schedule assumes and does."""

    latency: float
    per_byte: float
    """With the latency, the time to read what another thread wrote."""
    smallest_part: float
    """An instruction is cut into parts that each take at least this long."""
    evict: bool
    """Whether memory that several cores hold is evicted before it is rewritten."""


# A low cost of transfers keeps every thread busy, and a high one keeps data in the cache of the core that made it.
# Cutting spreads one network over the threads, but mixes up networks that could each have their own. Small parts let a
# thread take its rows through all layers of a forward pass. Which is better depends on the tape and on whether the
# cores share a cache, so the autotuner tries each of these.
STRATEGIES = (
    Strategy(300, 1, smallest_part=25_000, evict=True),
    Strategy(500, 0.15, smallest_part=math.inf, evict=False),
    Strategy(500, 0.15, smallest_part=25_000, evict=True),
    Strategy(300, 0.04, smallest_part=25_000, evict=False),
    Strategy(300, 0.04, smallest_part=2_000, evict=True),
)


def duration(instruction: Instruction) -> float:
    """Returns an estimate of the instruction's running time, in nanoseconds."""
    kernel = instruction.kernel
    target = instruction.writes[0]
    family = kernel.rpartition("_")[0]
    elements = target.size
    if instruction.fused:
        per_element = instruction.fused.nanoseconds
    elif instruction.family in ("matmul", "convolve"):
        columns = target.shape[-2]
        per_element = _PER_MULTIPLY_ADD * max(1, 12 / columns)
    elif family == "adam":
        per_element = 0.07
    elif family in ("sum", "dot", "amax", "amin"):
        per_element = 0.08 if target.shape[-1] >= 8 else 0.7
    elif family in FORMULAS or family.startswith("copy"):
        effort = FORMULAS[family].effort if family in FORMULAS else "cheap"
        per_element = _PER_ELEMENT[effort]
        if elements > 256 and not is_vectorisable(loops_of(instruction)[0], (target, *instruction.reads)):
            per_element *= 6
    elif family.startswith(("gather", "scatter")):
        per_element = 1.5 / target.shape[-1]
    else:
        per_element = 6
    return _PER_INSTRUCTION + elements * per_element


def _count_parts(instruction: Instruction, threads: int, strategy: Strategy) -> int:
    target = instruction.writes[0]
    is_long_dot = instruction.family == "dot" and target.ndim == 2 and target.shape[1] >= _SMALLEST_SPAN
    if instruction.family == "adam" or is_long_dot:
        # An optimiser's step and its gradient's norm span all layers. In small parts, each can stay with the thread
        # that has made its gradient and will read its weights.
        elements = target.size if is_long_dot else target.shape[0]
        return min(elements // _SMALLEST_SPAN, _SPANS_PER_THREAD * threads)
    return min(threads, int(duration(instruction) / strategy.smallest_part))


def _cut(instruction: Instruction, count: int) -> list[Instruction]:
    """Cuts an instruction along its output's outermost axis, so that each part writes its own range of memory."""
    target = instruction.writes[0]
    axes = [axis for axis in range(target.ndim - 1) if target.shape[axis] > 1 and target.strides[axis]]
    if count < 2 or not axes:
        return [instruction]
    axis = max(axes, key=target.strides.__getitem__)
    size = target.shape[axis]
    step = -(-size // count)
    parts = []
    for start in range(0, size, step):
        length = min(step, size - start)
        writes = tuple(operand.narrow(axis, start, length) for operand in instruction.writes)
        reads = tuple(operand.narrow(axis, start, length) for operand in instruction.reads)
        parts.append(instruction._replace(writes=writes, reads=reads))
    return parts


def dependencies(instructions: Sequence[Instruction], place_of: Callable[[Operand], int]) -> list[dict[int, int]]:
    """Returns, for each instruction, the earlier ones that it must follow and how many bytes it reads from each.

    Two operands overlap if `place_of` is the same for both and their byte ranges intersect.
    """
    writers: defaultdict[int, list[tuple[int, int, int]]] = defaultdict(list)
    readers: defaultdict[int, list[tuple[int, int, int]]] = defaultdict(list)
    result = []
    for index, instruction in enumerate(instructions):
        earlier: dict[int, int] = {}
        for operand in instruction.reads:
            place = place_of(operand)
            start = operand.offset
            end = operand.end
            for low, high, writer in writers[place]:
                if low < end and start < high:
                    earlier[writer] = min(end, high) - max(start, low)
            readers[place].append((start, end, index))
        for operand in instruction.writes:
            place = place_of(operand)
            start = operand.offset
            end = operand.end
            for accesses in (writers[place], readers[place]):
                for low, high, other in accesses:
                    if low < end and start < high and other != index:
                        earlier.setdefault(other, 0)
                # Accesses that this write covers can be forgotten: whatever follows the write follows them too.
                accesses[:] = [access for access in accesses if access[0] < start or end < access[1]]
            writers[place].append((start, end, index))
        result.append(earlier)
    return result


def schedule(instructions: Sequence[Instruction], threads: int, strategy: Strategy) -> list[tuple[Instruction, int]]:
    """Assigns each instruction, or part of one, to a thread. The order returned is also valid on a single thread."""
    parts = [part for whole in instructions for part in _cut(whole, _count_parts(whole, threads, strategy))]
    needs = dependencies(parts, lambda operand: operand.buffer)
    durations = [duration(part) for part in parts]
    followers: list[list[int]] = [[] for _ in parts]
    for index, earlier in enumerate(needs):
        for other in earlier:
            followers[other].append(index)

    unmet = [len(earlier) for earlier in needs]
    ready = [(0.0, index) for index, count in enumerate(unmet) if count == 0]
    free_at = [0.0] * threads
    finish = [0.0] * len(parts)
    thread_of = [0] * len(parts)

    def start_on(thread: int, index: int) -> float:
        start = free_at[thread]
        fetching = 0.0
        for other, size in needs[index].items():
            if thread_of[other] != thread:
                start = max(start, finish[other] + strategy.latency)
                fetching += strategy.latency + size * strategy.per_byte
        return start + fetching

    order = []
    while ready:
        _, index = heapq.heappop(ready)
        start, thread = min((start_on(thread, index), thread) for thread in range(threads))
        free_at[thread] = finish[index] = start + durations[index]
        thread_of[index] = thread
        order.append((parts[index], thread))
        for follower in followers[index]:
            unmet[follower] -= 1
            if unmet[follower] == 0:
                heapq.heappush(ready, (max(finish[other] for other in needs[follower]), follower))
    return order
