"""Passes that shorten a list of instructions without changing any result."""

from collections import Counter
from collections.abc import Collection, Sequence

from reinforge.capture.operands import Call, Entry, Instruction, Operand


def drop_dead(entries: Sequence[Entry], kept: Collection[int]) -> list[Entry]:
    """Drops the instructions that no `kept` buffer depends on. PyTorch calls stay, as they may draw random numbers."""
    live = set(kept)
    remaining = []
    for entry in reversed(entries):
        if isinstance(entry, Call) or any(operand.buffer in live for operand in entry.writes):
            remaining.append(entry)
            live.update(operand.buffer for operand in entry.reads)
    return remaining[::-1]


def _write_counts(entries: Sequence[Entry]) -> Counter[int]:
    return Counter(operand.buffer for entry in entries for operand in entry.writes)


def skip_copies(entries: Sequence[Entry], pinned: Collection[int]) -> list[Entry]:
    """Removes copies by reading their source instead, where neither the source nor the copy changes afterwards."""
    counts = _write_counts(entries)
    last_write = {operand.buffer: index for index, entry in enumerate(entries) for operand in entry.writes}
    # PyTorch calls keep their own buffers, since their results may depend on the alignment of what they read.
    pinned = {*pinned, *(read.buffer for entry in entries if isinstance(entry, Call) for read in entry.reads)}
    sources: dict[int, Operand] = {}

    def redirect(operand: Operand) -> Operand:
        source = sources.get(operand.buffer)
        if source:
            return operand._replace(buffer=source.buffer, offset=source.offset + operand.offset)
        return operand

    remaining = []
    for index, entry in enumerate(entries):
        if isinstance(entry, Instruction):
            entry = Instruction(entry.kernel, entry.writes, tuple(map(redirect, entry.reads)))
            target = entry.writes[0]
            source = entry.reads[0]
            if (
                entry.kernel.startswith("copy_")
                and target.buffer not in pinned
                and counts[target.buffer] == 1
                and last_write.get(source.buffer, -1) < index
                and target.has_layout_of(source)
            ):
                sources[target.buffer] = source._replace(offset=source.offset - target.offset)
                continue
        remaining.append(entry)
    return remaining


def fold_constants(
    entries: Sequence[Entry], literals: Collection[int], pinned: Collection[int]
) -> tuple[list[Instruction], list[Entry]]:
    """Returns the instructions that depend only on constants and so need to run once, and then the other entries."""
    counts = _write_counts(entries)
    constants = set(literals)
    once: list[Instruction] = []
    always: list[Entry] = []
    for entry in entries:
        if (
            isinstance(entry, Instruction)
            and all(operand.buffer in constants for operand in entry.reads)
            and all(counts[operand.buffer] == 1 and operand.buffer not in pinned for operand in entry.writes)
        ):
            once.append(entry)
            constants.update(operand.buffer for operand in entry.writes)
        else:
            always.append(entry)
    return once, always
