"""Turns a recording into a tape: optimised instructions, with memory of their own, that are ready to replay."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple, cast
from weakref import WeakSet

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from reinforge.capture.autotune import Autotuner
from reinforge.capture.lowering import lower
from reinforge.capture.operands import Call, Entry, Instruction, Operand
from reinforge.capture.passes import drop_dead, fold_constants, skip_copies
from reinforge.capture.portable import PortableTape
from reinforge.capture.schedule import TRANSFER_COSTS, TransferCost, duration, schedule
from reinforge.capture.scratch import assign_slots, buffer_sizes
from reinforge.capture.segments import Program, TorchCall
from reinforge.capture.sharing import make_portable, rows_are_independent
from reinforge.capture.threads import ThreadedProgram, openmp
from reinforge.capture.tracer import Recording, bytes_of
from reinforge.capture.watch import watch

Places = Mapping[int, tuple[torch.UntypedStorage, int]]
# The least work that is split between threads, and the work that justifies each further thread, both in estimated
# nanoseconds.
_WORTH_THREADS = 30_000
_WORTH_A_THREAD = 250_000


def _operands(entries: Iterable[Entry]) -> Iterable[Operand]:
    return (operand for entry in entries for operand in (*entry.writes, *entry.reads))


def _addresses(places: Places) -> dict[int, int]:
    return {buffer: storage.data_ptr() + start for buffer, (storage, start) in places.items()}


def _tensor(places: Places, operand: Operand) -> Tensor:
    with torch.inference_mode(False):
        return operand.tensor(*places[operand.buffer])


def _allocate(size: int) -> torch.UntypedStorage:
    return torch.zeros(size, dtype=torch.uint8).untyped_storage()


def _work(entries: Iterable[Entry]) -> float:
    return sum(duration(entry) for entry in entries if isinstance(entry, Instruction))


class _Layout(NamedTuple):
    """A tape's entries, in groups of instructions or of calls, with their threads and their scratch memory offsets."""

    groups: list[Sequence[tuple[Entry, int]]]
    offsets: dict[int, int]
    size: int
    evict: bool


def _lay_out(entries: Sequence[Entry], scratch: Mapping[int, int], transfer_cost: TransferCost | None) -> _Layout:
    """Lays out a tape for PyTorch's threads, or for one thread if `transfer_cost` is None."""
    groups: list[Sequence[tuple[Entry, int]]] = []
    for _, members in itertools.groupby(entries, type):
        group = list(members)
        work = _work(group) if transfer_cost else 0
        if transfer_cost and work > _WORTH_THREADS:
            threads = min(torch.get_num_threads(), 2 + int(work / _WORTH_A_THREAD))
            groups.append(schedule(cast(list[Instruction], group), threads, transfer_cost))
        else:
            groups.append([(entry, 0) for entry in group])
    ordered = [pair for group in groups for pair in group]
    offsets, size = assign_slots([entry for entry, _ in ordered], [thread for _, thread in ordered], scratch)
    return _Layout(groups, offsets, size, transfer_cost is not None and transfer_cost.evict)


class Workspace:
    """Scratch memory for tapes that never run at the same time. It is as large as the largest of them needs."""

    def __init__(self) -> None:
        self.memory = _allocate(0)
        self._tapes: WeakSet[Tape] = WeakSet()

    def admit(self, tape: "Tape", size: int) -> None:
        """Plans a tape in this memory. If that must grow to `size` bytes, the other tapes are planned anew."""
        if size > self.memory.nbytes():
            # Pages that no tape has written yet take no memory, so the old ones are freed before these count.
            self.memory = torch.empty(size, dtype=torch.uint8).untyped_storage()
            for other in self._tapes:
                other.plan_in(self.memory)
        self._tapes.add(tape)
        tape.plan_in(self.memory)


class Tape:
    """A recording that can be replayed on new inputs. `entries` is what remains after lowering and optimising it."""

    def __init__(self, recording: Recording, workspace: Workspace | None = None) -> None:
        self.recording = recording
        builder = lower(recording)
        outputs = {operand.buffer for operand in recording.outputs}
        pinned = {*recording.shared, *outputs, *(operand.buffer for operand in recording.inputs)}
        entries = skip_copies(drop_dead(builder.entries, {*recording.shared, *outputs}), pinned)
        once, self.entries = fold_constants(entries, builder.literals, pinned - outputs)

        # Inputs, outputs and constants have memory of their own. Everything else shares the scratch memory.
        sizes = buffer_sizes([*_operands(entries), *recording.inputs, *recording.outputs])
        lasting = {*pinned, *builder.literals, *(operand.buffer for operand in _operands(once))}
        own = {buffer: size for buffer, size in sizes.items() if buffer in lasting and buffer not in recording.shared}
        block = _allocate(sum(own.values()))
        places = {
            buffer: (block, start) for buffer, start in zip(own, itertools.accumulate([0, *own.values()]), strict=False)
        }
        for buffer in own.keys() & builder.literals.keys():
            content = np.frombuffer(builder.literals[buffer][: own[buffer]], np.uint8)
            _tensor(places, Operand.dense(buffer, torch.uint8, content.shape)).numpy()[:] = content
        places |= {buffer: (storage, 0) for buffer, storage in recording.shared.items()}
        Program(once, _addresses(places)).run()

        self.inputs = [_tensor(places, operand).numpy() for operand in recording.inputs]
        self.outputs = [_tensor(places, operand).numpy() for operand in recording.outputs]
        self.has_moved = watch(recording.shared.values())
        self._places = places
        self.size: int = sum(size for buffer, size in sizes.items() if buffer in lasting)
        """The bytes of its inputs, outputs, weights and constants."""
        self.seconds = _work(self.entries) / 1e9
        """An estimate of the time that the native instructions take on one thread."""

        scratch = {buffer: size for buffer, size in sizes.items() if buffer not in lasting}
        layouts = [_lay_out(self.entries, scratch, None)]
        if torch.get_num_threads() > 1 and _work(self.entries) > _WORTH_THREADS and openmp():
            layouts[:0] = [_lay_out(self.entries, scratch, transfer_cost) for transfer_cost in TRANSFER_COSTS]
        self._layouts = layouts
        (workspace or Workspace()).admit(self, max(layout.size for layout in layouts))

    def plan_in(self, scratch_memory: torch.UntypedStorage) -> None:
        """Makes the tape ready to replay, with its temporaries in this memory."""
        self.plans = [ThreadPlan(layout, self._places, scratch_memory) for layout in self._layouts]
        ways = [plan.segments[0].run if len(plan.segments) == 1 else plan.run for plan in self.plans]
        if len(ways) == 1:
            self.replay = ways[0]
        else:
            self.replay = Autotuner(*ways).run

    def run(self, arrays: Sequence[NDArray[Any]]) -> tuple[NDArray[Any], ...]:
        """Replays the tape on these inputs, and returns copies of its outputs."""
        for target, array in zip(self.inputs, arrays):  # noqa: B905 - a keyword makes zip three times as slow.
            target[...] = array
        self.replay()
        return tuple(map(np.ndarray.copy, self.outputs))

    @cached_property
    def _state(self) -> list[Operand]:
        return [x for entry in self.entries for x in entry.writes if x.buffer in self.recording.shared]

    @cached_property
    def portable(self) -> PortableTape | None:
        """The tape in a form for processes that each use some of its rows, or None if they could not.

        It refers to the tape's memory, so each pickle of it has the weights of that moment.
        """
        instructions = [entry for entry in self.entries if isinstance(entry, Instruction)]
        operands = self.recording.inputs, self.recording.outputs, self._state
        if len(instructions) < len(self.entries) or not rows_are_independent(instructions, *operands):
            return None
        contents = {buffer: bytes_of(storage).numpy()[start:] for buffer, (storage, start) in self._places.items()}
        return make_portable(instructions, *operands, contents)

    def take_state(self, changed: Sequence[NDArray[Any]]) -> None:
        """Takes over the state that replays of the portable tape have changed."""
        for operand, values in zip(self._state, changed, strict=True):
            _tensor(self._places, operand).numpy()[...] = values

    def repeat(self, times: int) -> None:
        """Runs a tape without inputs several times. The loop is native unless the tape needs threads or PyTorch."""
        segments = [segment for plan in self.plans for segment in plan.segments]
        if len(segments) == 1 and isinstance(segments[0], Program):
            segments[0].repeat(times)
        else:
            for _ in range(times):
                self.replay()


class ThreadPlan:
    """One way to spread a tape's entries over threads. All plans give bit-identical results."""

    def __init__(self, layout: _Layout, places: Places, scratch_memory: torch.UntypedStorage) -> None:
        self._places = {**places, **{buffer: (scratch_memory, offset) for buffer, offset in layout.offsets.items()}}
        addresses = _addresses(self._places)
        self.segments: list[Program | ThreadedProgram | TorchCall] = []
        for group in layout.groups:
            entries, threads = zip(*group, strict=True)
            if isinstance(entries[0], Call):
                self.segments += [TorchCall(call, partial(_tensor, self._places)) for call in entries]
            elif any(threads):
                self.segments.append(ThreadedProgram(entries, threads, addresses, layout.evict))
            else:
                self.segments.append(Program(entries, addresses))

    def run(self) -> None:
        for segment in self.segments:
            segment.run()
