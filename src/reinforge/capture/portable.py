"""A copy of a tape that another process on this machine can replay. This module does not import PyTorch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from reinforge.capture.kernels.library import address_of
from reinforge.capture.kernels.processor import CACHE_LINE
from reinforge.capture.program import Program
from reinforge.capture.transfers import Transfers


class View(NamedTuple):
    """Where an array lies in a portable tape's memory. These are the arguments of `np.ndarray`."""

    shape: tuple[int, ...]
    dtype: str
    offset: int
    strides: tuple[int, ...]


class PortableTape(NamedTuple):
    """A tape's instructions, with offsets in place of addresses, and the contents of its memory."""

    words: NDArray[np.int64]
    addresses: NDArray[np.int64]
    """The positions of the words that hold an offset into the memory."""
    kernels: list[tuple[int, str]]
    """The position and the name of each instruction's kernel."""
    inputs: list[View]
    outputs: list[View]
    changed: list[View]
    """The state that a replay changes, such as the counter of random numbers."""
    size: int
    contents: Sequence[tuple[int, NDArray[np.uint8]]]
    """The offset and the bytes of each constant, weight and input."""


class LoadedTape:
    """A portable tape with memory of its own in this process."""

    def __init__(self, tape: PortableTape) -> None:
        unaligned = np.zeros(tape.size + CACHE_LINE, np.uint8)
        memory = unaligned[-unaligned.ctypes.data % CACHE_LINE :]
        for offset, content in tape.contents:
            memory[offset : offset + len(content)] = content

        def array_at(view: View) -> NDArray[Any]:
            return np.ndarray(view.shape, view.dtype, memory, view.offset, view.strides)

        self.inputs = [array_at(view) for view in tape.inputs]
        self.outputs = [array_at(view) for view in tape.outputs]
        self.changed = [array_at(view) for view in tape.changed]
        self._memory = memory
        words = tape.words.copy()
        words[tape.addresses] += memory.ctypes.data
        for position, kernel in tape.kernels:
            words[position] = address_of(kernel)
        self._program = Program(words.tolist())

    def replay(self) -> None:
        """Runs the tape on the arrays `inputs`, and leaves its results in `outputs`."""
        self._program.run()

    def repeat(self, times: int, transfers: Transfers) -> None:
        """Replays the tape several times, each between the transfers."""
        transfers.around_program(self._program.entry(), times)
