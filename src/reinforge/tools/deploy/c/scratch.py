"""Packs intermediate results tightly, since a microcontroller has little memory."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from reinforge.capture.operands import Instruction
from reinforge.capture.scratch import assign_slots


class Scratch(NamedTuple):
    """An array for intermediate results of one dtype. Its size, and each buffer's offset in it, count elements."""

    offsets: dict[int, int]
    size: int


class _Slot(NamedTuple):
    """Memory that is in use from one instruction to another, both included."""

    size: int
    first: int
    last: int


def pack(instructions: Sequence[Instruction], sizes: Mapping[int, int]) -> Scratch:
    """Places the buffers that have these sizes.

    Capture lets buffers of one size share a slot, and computes in place where it can. The slots, largest first, then
    each take the lowest place that is free for as long as they are in use.
    """
    slot_of, _ = assign_slots(instructions, [0] * len(instructions), sizes)
    slots: dict[int, _Slot] = {}
    for index, instruction in enumerate(instructions):
        for operand in (*instruction.writes, *instruction.reads):
            if operand.buffer in sizes:
                key = slot_of[operand.buffer]
                first = slots[key].first if key in slots else index
                slots[key] = _Slot(sizes[operand.buffer], first, index)
    starts: dict[int, int] = {}
    for key, slot in sorted(slots.items(), key=lambda item: -item[1].size):
        start = 0
        for other_key in sorted(starts, key=starts.__getitem__):
            other = slots[other_key]
            are_used_together = other.first <= slot.last and slot.first <= other.last
            if are_used_together and starts[other_key] < start + slot.size:
                start = max(start, starts[other_key] + other.size)
        starts[key] = start
    size = max(start + slots[key].size for key, start in starts.items())
    return Scratch({buffer: starts[key] for buffer, key in slot_of.items()}, size)
