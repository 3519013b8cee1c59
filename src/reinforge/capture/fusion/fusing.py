"""Replaces each chain of a tape by one instruction, and compiles their loops together."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

from llvmlite import ir

from reinforge.capture.encoding import loops_of
from reinforge.capture.fusion.chains import Chain, elements_of, find_chains
from reinforge.capture.fusion.recipes import Recipe, Step, define_loop
from reinforge.capture.kernels.machine_code import MachineCode, digest_of_sources
from reinforge.capture.kernels.processor import has
from reinforge.capture.lowering.builder import DTYPE_NAMES
from reinforge.capture.operands import Entry, Fused, Instruction, Operand, operands_of
from reinforge.capture.schedule import duration

_WIDTH = 16 if has("avx512f") else 8
# A fused loop takes about this share of the time of its instructions.
_TIME_SHARE = 0.6


class _Loop(NamedTuple):
    instruction: Instruction
    recipe: Recipe
    nanoseconds: float


def _uses(entries: Iterable[Entry]) -> Counter[int]:
    return Counter(operand.buffer for operand in operands_of(*entries))


def _with_loops_as_axes(writes: Sequence[Operand], reads: Sequence[Operand]) -> Instruction:
    """Returns an instruction whose axes are its loops, outermost first, so that cutting it keeps their order."""
    operands = [operand.unsqueeze(-1) for operand in (*writes, *reads)]
    loops = loops_of(Instruction("fused", tuple(operands), ()))[::-1]
    shape = [*(size for size, _ in loops), 1]
    views = tuple(x.view(shape, [*(strides[at] for _, strides in loops), 0]) for at, x in enumerate(operands))
    return Instruction("fused", views[: len(writes)], views[len(writes) :])


def _loop_of(chain: Chain, uses: Counter[int], lasting: Collection[int]) -> _Loop:
    """`uses` counts the operands of each buffer in the whole tape. A result that only this chain uses is not stored."""
    inputs: dict[Operand, None] = {}
    written: dict[Operand, None] = {}
    for instruction in chain.instructions:
        read = itertools.chain(*map(elements_of, instruction.reads))
        inputs |= dict.fromkeys(element for element in read if element not in written)
        written[elements_of(instruction.writes[0])[0]] = None
    numbers = {element: number for number, element in enumerate(inputs)}
    steps = []
    for number, instruction in enumerate(chain.instructions, len(inputs)):
        arguments = tuple(tuple(map(numbers.__getitem__, elements_of(read))) for read in instruction.reads)
        steps.append(Step(instruction.kernel, arguments))
        numbers[elements_of(instruction.writes[0])[0]] = number
    own_uses = _uses(chain.instructions)
    outputs = [x for x in written if x.buffer in lasting or uses[x.buffer] > own_uses[x.buffer]] or [*written][-1:]
    fused = _with_loops_as_axes(outputs, list(inputs))

    def described(operands: Sequence[Operand]) -> tuple[tuple[str, int], ...]:
        return tuple((DTYPE_NAMES[x.dtype], x.strides[-2]) for x in operands)

    target = fused.writes[0]
    widths = (*(width for width in dict.fromkeys((_WIDTH, 8)) if width <= target.shape[-2]), 1)
    stored = tuple(numbers[x] for x in outputs)
    recipe = Recipe(described(fused.writes), described(fused.reads), tuple(steps), stored, widths)
    return _Loop(fused, recipe, _TIME_SHARE * sum(map(duration, chain.instructions)) / target.size)


class Fusion:
    """The fused form of a tape's entries, which leaves the same bits in the `lasting` buffers."""

    def __init__(self, entries: Sequence[Entry], lasting: Collection[int]) -> None:
        uses = _uses(entries)
        self._planned: list[Entry | _Loop] = []
        for kind, members in itertools.groupby(entries, type):
            if kind is not Instruction:
                self._planned += members
                continue
            for chain in find_chains(cast(list[Instruction], list(members))):
                first, *others = chain.instructions
                self._planned.append(_loop_of(chain, uses, lasting) if others else first)
        recipes = dict.fromkeys(entry.recipe for entry in self._planned if isinstance(entry, _Loop))
        self._names = {recipe: f"fused_{number}" for number, recipe in enumerate(recipes)}
        source = digest_of_sources(Path(__file__).parent) + repr(self._names).encode()
        self._code = MachineCode("fused", source, self._write_module)

    def _write_module(self) -> Any:
        module = ir.Module("fused")
        for recipe, name in self._names.items():
            define_loop(module, name, recipe)
        return module

    @property
    def is_cached(self) -> bool:
        return self._code.is_cached

    def entries(self) -> list[Entry]:
        """Returns the entries. Unless their code is cached, compiling it takes about a second."""
        entries: list[Entry] = []
        for entry in self._planned:
            if isinstance(entry, _Loop):
                address = self._code.address_of(self._names[entry.recipe])
                entry = entry.instruction._replace(fused=Fused(address, entry.nanoseconds))
            entries.append(entry)
        return entries
