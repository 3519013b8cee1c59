"""Finds the element-wise instructions that can share one loop."""

from collections.abc import Sequence

from reinforge.capture.kernels.reductions import REDUCTIONS, SHORT_DEPTH
from reinforge.capture.lowering.builder import is_elementwise
from reinforge.capture.operands import Instruction, Operand
from reinforge.capture.schedule import dependencies

# Chains that do not depend on each other may run on different threads, so only tiny ones are joined.
_LARGEST_JOINED = 32
# Longer chains take long to compile, and gain little more.
_LONGEST_CHAIN = 48


def is_fusable(instruction: Instruction) -> bool:
    """Returns whether the instruction is element-wise, or a reduction along a short axis."""
    if instruction.family in REDUCTIONS:
        return instruction.writes[0].shape[-1] < SHORT_DEPTH
    return is_elementwise(instruction)


def elements_of(operand: Operand) -> list[Operand]:
    """Returns a view for each position along the depth, without that axis and without axes of size 1."""
    axes = [axis for axis, size in enumerate(operand.shape[:-1]) if size != 1]
    return [operand.narrow(-1, position, 1).permute(axes) for position in range(operand.shape[-1])]


def _overlap(a: Operand, b: Operand) -> bool:
    return a.buffer == b.buffer and a.offset < b.end and b.offset < a.end


class Chain:
    """Instructions that run together. If there are several, all are fusable and have results of one shape."""

    def __init__(self, first: Instruction) -> None:
        self.instructions: list[Instruction] = []
        self.shape = elements_of(first.writes[0])[0].shape if is_fusable(first) else None
        self._read: set[Operand] = set()
        self._written: set[Operand] = set()
        self.add(first)

    def add(self, instruction: Instruction) -> None:
        self.instructions.append(instruction)
        if self.shape is not None:
            self._read.update(*map(elements_of, instruction.reads))
            self._written.update(elements_of(instruction.writes[0]))

    def can_take(self, other: "Chain") -> bool:
        """Returns whether one loop can run both, as it can if they share memory only element for element."""
        if self.shape is None or self.shape != other.shape or len(self.instructions) >= _LONGEST_CHAIN:
            return False
        for written, used in ((self._written, other._read | other._written), (other._written, self._read)):
            if any(a != b and _overlap(a, b) for a in written for b in used):
                return False
        return True


def find_chains(instructions: Sequence[Instruction]) -> list[Chain]:
    """Returns chains that hold every instruction once, in an order in which they can run.

    An instruction moves up into the last chain that it depends on, if that can take it.
    """
    chains: list[Chain] = []
    places: list[int] = []
    for instruction, earlier in zip(instructions, dependencies(instructions, lambda x: x.buffer), strict=True):
        own = Chain(instruction)
        first = max((places[index] for index in earlier), default=0)
        if instruction.writes[0].size <= _LARGEST_JOINED:
            candidates = range(first, len(chains))
        else:
            candidates = range(first, first + bool(earlier))
        place = next((place for place in candidates if chains[place].can_take(own)), len(chains))
        if place == len(chains):
            chains.append(own)
        else:
            chains[place].add(instruction)
        places.append(place)
    return chains
