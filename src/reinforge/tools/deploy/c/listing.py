"""Turns a function of tensors into a list of capture's instructions, with their constants and their scratch memory."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from reinforge.capture.lowering import lower
from reinforge.capture.lowering.builder import DTYPE_NAMES
from reinforge.capture.operands import Call, Entry, Instruction, Operand
from reinforge.capture.passes import drop_dead, fold_constants, skip_copies
from reinforge.capture.segments import TorchCall, program_of
from reinforge.capture.tracer import bytes_of, record
from reinforge.core.errors import ReinforgeError
from reinforge.spaces.leaves import Array
from reinforge.tools.deploy.c.scratch import Scratch, pack
from reinforge.tools.deploy.float32 import KEEPS_FLOAT64


class NotInC(ReinforgeError):
    """The policy does something for which no C is generated."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"the policy cannot be written as C: {reason} An ONNX file may serve instead.")


class Listing(NamedTuple):
    """All that a function computes. Each buffer is an input, an output, a constant or a part of the scratch memory."""

    instructions: list[Instruction]
    inputs: list[int]
    outputs: list[int]
    """An output is written only when nothing remains to be computed, so it may share memory with an input."""
    constants: dict[int, Array]
    scratch: dict[str, Scratch]
    """By dtype, since C may not read one array as several types."""

    @property
    def scratch_bytes(self) -> int:
        return sum(np.dtype(dtype).itemsize * scratch.size for dtype, scratch in self.scratch.items())

    @property
    def constant_bytes(self) -> int:
        return sum(values.nbytes for values in self.constants.values())

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        """Runs the instructions with capture's kernels, in memory that is laid out as it is in C."""
        memory = self.constants | dict(zip(self.inputs + self.outputs, [*inputs, *outputs], strict=True))
        for dtype, scratch in self.scratch.items():
            block = np.zeros(scratch.size, dtype)
            memory |= {buffer: block[offset:] for buffer, offset in scratch.offsets.items()}
        _run(self.instructions, memory)


def _run(instructions: Sequence[Instruction], memory: Mapping[int, Array]) -> None:
    program_of(instructions, {buffer: values.ctypes.data for buffer, values in memory.items()}).run()


def _operands(entries: Iterable[Entry]) -> list[Operand]:
    return [operand for entry in entries for operand in (*entry.writes, *entry.reads)]


def _extents(operands: Iterable[Operand]) -> dict[int, int]:
    """Returns how many bytes of each buffer these operands reach."""
    extents: dict[int, int] = {}
    for operand in operands:
        extents[operand.buffer] = max(operand.end, extents.get(operand.buffer, 0))
    return extents


def _stand_in(entry: Entry) -> Instruction:
    """Returns a call as an instruction, since the passes neither drop nor fold a call."""
    if isinstance(entry, Call):
        return Instruction(str(entry.function), entry.writes, entry.reads)
    return entry


def _shorten(
    entries: Sequence[Entry], kept: set[int], known: Collection[int], pinned: set[int]
) -> tuple[list[Entry], list[Instruction]]:
    """Returns what the kept buffers need: first all that follows from the known ones alone, and then the rest."""
    calls: dict[Entry, Call] = {_stand_in(entry): entry for entry in entries if isinstance(entry, Call)}
    needed = [calls.get(entry, entry) for entry in drop_dead(list(map(_stand_in, entries)), kept)]
    if any(isinstance(it, Call) and torch.Tag.nondeterministic_seeded in it.function.tags for it in needed):
        raise NotInC("one of its modules draws random numbers while it acts.")
    once, always = fold_constants(list(map(_stand_in, skip_copies(needed, pinned))), known, pinned)
    missing = {str(calls[entry].function) for entry in always if entry in calls}
    if missing:
        raise NotInC(f"it uses {', '.join(sorted(missing))}, for which no C is generated.")
    return [calls.get(entry, entry) for entry in once], list(map(_stand_in, always))


def _compute(entries: Sequence[Entry], known: dict[int, Array]) -> None:
    """Runs the entries on the bytes of the known buffers, and adds their results to those."""
    results = _extents(operand for entry in entries for operand in entry.writes)
    known |= {buffer: np.zeros(size, np.uint8) for buffer, size in results.items()}
    for entry in entries:
        if isinstance(entry, Call):
            TorchCall(entry, lambda it: it.tensor(torch.from_numpy(known[it.buffer]).untyped_storage())).run()
        else:
            _run([entry], known)


def _dtypes(instructions: Sequence[Instruction]) -> dict[int, str]:
    dtypes: dict[int, str] = {}
    for operand in _operands(instructions):
        dtype = DTYPE_NAMES[operand.dtype]
        if dtype == "float64":
            raise NotInC(KEEPS_FLOAT64)
        if dtypes.setdefault(operand.buffer, dtype) != dtype:
            raise NotInC("it views the bytes of a tensor as another dtype.")
    return dtypes


def list_instructions(function: Callable[..., Sequence[Tensor]], examples: Sequence[Tensor]) -> Listing:
    """Records a function that leaves its inputs unchanged. All that depends only on weights is computed now, once."""
    with torch.no_grad():
        recording, _ = record(function, examples)
    if recording.fallback_reason:
        raise NotInC(f"{recording.fallback_reason}.")
    builder = lower(recording)
    if any(operand.buffer in recording.shared for entry in builder.entries for operand in entry.writes):
        raise NotInC("one of its modules changes its own tensors while it acts.")
    inputs = [operand.buffer for operand in recording.inputs]
    outputs = [operand.buffer for operand in recording.outputs]
    pinned = {*inputs, *outputs, *recording.shared}
    known = {buffer: np.frombuffer(bytearray(content), np.uint8) for buffer, content in builder.literals.items()}
    known |= {buffer: bytes_of(storage).numpy() for buffer, storage in recording.shared.items()}
    once, instructions = _shorten(builder.entries, set(outputs), known, pinned)
    _compute(once, known)

    dtypes = _dtypes(instructions)
    constants = {}
    temporaries: dict[str, dict[int, int]] = {}
    for buffer, size in _extents(_operands(instructions)).items():
        dtype = dtypes[buffer]
        if buffer in known:
            constants[buffer] = known[buffer][:size].view(dtype)
        elif buffer not in pinned:
            temporaries.setdefault(dtype, {})[buffer] = size // np.dtype(dtype).itemsize
    scratch = {dtype: pack(instructions, sizes) for dtype, sizes in temporaries.items()}
    return Listing(instructions, inputs, outputs, constants, scratch)
