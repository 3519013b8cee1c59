"""A fast message channel between two processes that take turns.

The pickled message goes through shared memory, and a wire carries only its length.
"""

import copyreg
import mmap
import os
import pickle
import struct
from time import monotonic
from typing import Any

import numpy as np

from reinforge.envs.process.system import Wire, grow, yield_core
from reinforge.spaces.leaves import Array

_LENGTH = struct.Struct("q")
_PAGE = mmap.ALLOCATIONGRANULARITY


def _array(content: bytearray, dtype: str, shape: tuple[int, ...]) -> Array:
    return np.ndarray(shape, dtype, content)


def _reduce_array(array: Array) -> Any:
    """Reduces an array for pickling. NumPy's own method takes longer than a step of a cheap env."""
    if array.dtype.kind not in "biuf":
        return array.__reduce__()
    return _array, (bytearray(array.data), array.dtype.str, array.shape)


class Channel:
    """One end of the channel. `memory` is the descriptor of a file that both ends map.

    The wire's system calls order the accesses to that memory, also on processors that reorder them, as ARM's do.
    """

    def __init__(self, wire: Wire, memory: int) -> None:
        self._wire = wire
        self._memory = memory
        self._map = self._mapped(_PAGE)
        self.heartbeat = memoryview(mmap.mmap(memory, 8)).cast("d")
        """A time that both ends see. It has the first page, and messages have the rest."""
        self._pickler = pickle.Pickler(self, protocol=5)
        self._pickler.dispatch_table = copyreg.dispatch_table | {np.ndarray: _reduce_array}
        self._length = 0

    def _mapped(self, size: int) -> mmap.mmap:
        grow(self._memory, _PAGE + size)
        return mmap.mmap(self._memory, size, offset=_PAGE)

    def write(self, content: Any) -> None:
        """Appends bytes to the message that is being sent. The pickler calls it, as it would a file's."""
        start = self._length
        self._length += len(content)
        if self._length > len(self._map):
            self._map = self._mapped(2 * self._length)
        self._map[start : self._length] = content

    def send(self, message: Any) -> None:
        self._length = 0
        try:
            self._pickler.dump(message)
        finally:
            self._pickler.clear_memo()
        self._wire.write(_LENGTH.pack(self._length))

    def linger(self, seconds: float) -> None:
        """Busy-waits for a message that is expected soon, yielding the core to any other process that wants it."""
        end = monotonic() + seconds
        while not self._wire.wait(0) and monotonic() < end:
            yield_core()

    def wait(self, seconds: float) -> bool:
        """Returns whether a message arrived, or the other side closed, within the time limit."""
        return self._wire.wait(seconds)

    def receive(self) -> Any:
        """Waits for the next message and returns it. Raises EOFError if the other side has closed."""
        length = _LENGTH.unpack(self._wire.read())[0]
        if length > len(self._map):
            self._map = self._mapped(2 * length)
        return pickle.loads(self._map)

    def close(self) -> None:
        self._wire.close()
        os.close(self._memory)
        self._map.close()
        self.heartbeat.release()
