"""A native program: encoded instructions that run without the interpreter lock. This does not import PyTorch."""

import ctypes
from collections.abc import Sequence
from functools import partial

import numpy as np

from reinforge.capture.kernels.arrays import address_of_array
from reinforge.capture.kernels.interpreter import NOT_FINITE
from reinforge.capture.kernels.library import program_repeater, program_runner
from reinforge.core.errors import IndexOutOfRange


class NotFinite(Exception):
    """An array that a program had to check holds NaN or an infinity."""


class Program:
    """Runs encoded instructions on the calling thread. `words` has them, after one word that reports a failure."""

    def __init__(self, encoded: Sequence[int]) -> None:
        self._array = np.array([0, *encoded, 0], np.int64)
        self.words = self._array.data
        self._address = address_of_array(self._array)
        pointer = ctypes.c_void_p(self._address)
        self._run = partial(program_runner(), pointer)
        self._repeat = partial(program_repeater(), pointer)

    def entry(self) -> int:
        """Returns the address at which another program can call this one now."""
        return self._address

    def run(self) -> None:
        """Runs the instructions once. It raises `IndexOutOfRange` if a kernel met a bad index."""
        self._run()
        if self.words[0]:
            self._raise()

    def repeat(self, times: int) -> None:
        """Runs the instructions this many times, in a native loop that skips all that follows a failure."""
        self._repeat(times)
        if self.words[0]:
            self._raise()

    def _raise(self) -> None:
        failure = self.words[0]
        self.words[0] = 0
        if failure == NOT_FINITE:
            raise NotFinite
        raise IndexOutOfRange
