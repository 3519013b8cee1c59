"""Plans: the ways in which a tape's entries are spread over threads and placed in memory."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor

from reinforge.capture.operands import Call, Entry, Instruction, Operand
from reinforge.capture.program import Program
from reinforge.capture.schedule import STRATEGIES, Strategy, duration, schedule
from reinforge.capture.scratch import assign_slots
from reinforge.capture.segments import TorchCall, program_of
from reinforge.capture.threads import ThreadedProgram, openmp
from reinforge.capture.transfers import Transfers

Places = Mapping[int, tuple[torch.UntypedStorage, int]]
# The least work that is split between threads, and the work that justifies each further thread, both in estimated
# nanoseconds.
_WORTH_THREADS = 30_000
_WORTH_A_THREAD = 250_000


def addresses_of(places: Places) -> dict[int, int]:
    return {buffer: storage.data_ptr() + start for buffer, (storage, start) in places.items()}


def tensor_at(places: Places, operand: Operand) -> Tensor:
    with torch.inference_mode(False):
        return operand.tensor(*places[operand.buffer])


def work_of(entries: Iterable[Entry]) -> float:
    return sum(duration(entry) for entry in entries if isinstance(entry, Instruction))


class Layout(NamedTuple):
    """A tape's entries, in groups of instructions or of calls, with their threads and their scratch memory offsets."""

    groups: list[Sequence[tuple[Entry, int]]]
    offsets: dict[int, int]
    size: int
    evict: bool


def _lay_out(entries: Sequence[Entry], scratch: Mapping[int, int], strategy: Strategy | None) -> Layout:
    """Lays out a tape for PyTorch's threads, or for one thread if `strategy` is None."""
    groups: list[Sequence[tuple[Entry, int]]] = []
    for _, members in itertools.groupby(entries, type):
        group = list(members)
        work = work_of(group) if strategy else 0
        if strategy and work > _WORTH_THREADS:
            threads = min(torch.get_num_threads(), 2 + int(work / _WORTH_A_THREAD))
            groups.append(schedule(cast(list[Instruction], group), threads, strategy))
        else:
            groups.append([(entry, 0) for entry in group])
    ordered = [pair for group in groups for pair in group]
    offsets, size = assign_slots([entry for entry, _ in ordered], [thread for _, thread in ordered], scratch)
    return Layout(groups, offsets, size, strategy is not None and strategy.evict)


def layouts_of(entries: Sequence[Entry], scratch: Mapping[int, int], threaded: bool) -> list[Layout]:
    """Returns the layouts that are worth trying, given the size of each temporary. The last is for one thread."""
    strategies: Sequence[Strategy] = ()
    if threaded and torch.get_num_threads() > 1 and work_of(entries) > _WORTH_THREADS and openmp():
        strategies = STRATEGIES
    return [_lay_out(entries, scratch, strategy) for strategy in (*strategies, None)]


class ThreadPlan:
    """One way to spread a tape's entries over threads. All plans give bit-identical results."""

    def __init__(self, layout: Layout, places: Places, scratch_memory: torch.UntypedStorage) -> None:
        self._places = {**places, **{buffer: (scratch_memory, offset) for buffer, offset in layout.offsets.items()}}
        addresses = addresses_of(self._places)
        self.segments: list[Program | TorchCall] = []
        for group in layout.groups:
            entries, threads = zip(*group, strict=True)
            if isinstance(entries[0], Call):
                self.segments += [TorchCall(call, partial(tensor_at, self._places)) for call in entries]
            elif any(threads):
                self.segments.append(ThreadedProgram(entries, threads, addresses, layout.evict))
            else:
                self.segments.append(program_of(entries, addresses))
        self._whole: Program | None = None
        if len(self.segments) == 1 and isinstance(self.segments[0], Program):
            self._whole = self.segments[0]
        self.run = self._whole.run if self._whole else self._run_segments

    def _run_segments(self) -> None:
        for segment in self.segments:
            segment.run()

    def repeat(self, times: int, transfers: Transfers | None) -> None:
        """Runs the entries several times. The loop is native unless they include calls of PyTorch."""
        if self._whole and transfers:
            transfers.around_program(self._whole.entry(), times)
        elif self._whole:
            self._whole.repeat(times)
        elif transfers:
            transfers.around_function(self.run, times)
        else:
            for _ in range(times):
                self.run()
