"""Runs a scheduled program on PyTorch's own OpenMP threads, so that no second thread pool competes for the cores."""

import ctypes
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

from reinforge.capture.encoding import encode
from reinforge.capture.eviction import evictions
from reinforge.capture.kernels.library import address_of
from reinforge.capture.kernels.processor import has
from reinforge.capture.operands import Instruction
from reinforge.capture.program import Program
from reinforge.capture.schedule import dependencies

# Each thread's progress counter has two cache lines to itself, to avoid false sharing.
_COUNTER_WORDS = 16
_SOFT_PAUSE = 1
_THREADS_WORD = 3


class OpenMP(NamedTuple):
    """OpenMP's functions: one that Python calls, and the addresses of those that kernels call."""

    pause: Any
    parallel: int
    thread_number: int
    thread_count: int
    yield_core: int


@cache
def openmp() -> OpenMP | None:
    """Returns the OpenMP runtime that PyTorch is linked against, or None if it lacks GNU's entry point."""
    try:
        linked = ctypes.CDLL(torch._C.__file__)
        pause = linked.omp_pause_resource_all
        helpers = linked.GOMP_parallel, linked.omp_get_thread_num, linked.omp_get_num_threads, linked.sched_yield
    except (OSError, AttributeError):
        return None
    return OpenMP(pause, *(ctypes.cast(helper, ctypes.c_void_p).value or 0 for helper in helpers))


def end_idle_threads() -> None:
    """Ends OpenMP's idle threads, which would spin for milliseconds on cores that other processes are about to need.

    OpenMP starts them again when they have work.
    """
    runtime = openmp()
    if runtime:
        runtime.pause(_SOFT_PAUSE)


class ThreadedProgram(Program):
    """A program in which each thread runs its own instructions, and waits where it needs another thread's results."""

    def __init__(
        self, instructions: Sequence[Instruction], threads: Sequence[int], addresses: Mapping[int, int], evict: bool
    ) -> None:
        runtime = openmp()
        assert runtime is not None
        count = max(threads) + 1
        self._progress = np.zeros((count + 1, _COUNTER_WORDS), np.int64)[1:]
        counters = [row.ctypes.data for row in self._progress]

        # Buffers that share a slot have one address, so this also orders the reuse of slots.
        waits: list[dict[int, int]] = []
        seen = [[-1] * count for _ in range(count)]
        for thread, earlier in zip(threads, dependencies(instructions, lambda x: addresses[x.buffer]), strict=True):
            waits.append({})
            for other in earlier:
                if threads[other] != thread and other > seen[thread][threads[other]]:
                    seen[thread][threads[other]] = waits[-1][threads[other]] = other
        awaited = {other for wait in waits for other in wait.values()}

        evicted: list[list[tuple[int, int]]] = [[] for _ in instructions]
        if evict and has("clflushopt"):
            evicted = evictions(instructions, threads, addresses)
        merged: list[int] = []
        by_thread: list[list[int]] = [[] for _ in range(count)]
        for index, (instruction, thread) in enumerate(zip(instructions, threads, strict=True)):
            for other_thread, other in waits[index].items():
                by_thread[thread] += [
                    address_of("wait_for_progress"),
                    40,
                    counters[other_thread],
                    other + 1,
                    runtime.yield_core,
                ]
            for start, length in evicted[index]:
                by_thread[thread] += [address_of("evict"), 32, start, length]
            words = encode(instruction, addresses)
            merged += words
            by_thread[thread] += words
            if index in awaited:
                by_thread[thread] += [address_of("signal_progress"), 32, counters[thread], index + 1]

        self._code = [np.array([*words, 0], np.int64) for words in (merged, *by_thread)]
        starts = (code.ctypes.data for code in self._code)
        self._pool_words = np.array([0, runtime.thread_number, runtime.thread_count, count, *starts], np.int64)
        arguments = [runtime.parallel, address_of("run_thread"), self._pool_words.ctypes.data]
        super().__init__([address_of("run_in_parallel"), 64, 0, *arguments, counters[0], self._progress.nbytes])

    def entry(self) -> int:
        # Asking for fewer threads than PyTorch does would make OpenMP end and restart the others.
        self.words[_THREADS_WORD] = torch.get_num_threads()
        return super().entry()

    def run(self) -> None:
        self.repeat(1)

    def repeat(self, times: int) -> None:
        self.entry()
        super().repeat(times)
