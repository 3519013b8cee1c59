"""Messages between two processes that take turns: arrays go through shared memory, and the rest through a socket."""

import mmap
import os
import pickle
from itertools import accumulate, pairwise
from multiprocessing.connection import Connection
from typing import Any


class Channel:
    """`memory` is the descriptor of a file without a name, so nothing is left behind however the processes end."""

    def __init__(self, connection: Connection, memory: int) -> None:
        self.connection, self._memory = connection, memory
        self._map: mmap.mmap | None = None

    def _at_least(self, size: int) -> mmap.mmap:
        if self._map is None or len(self._map) < size:
            if os.fstat(self._memory).st_size < max(size, 1):
                os.ftruncate(self._memory, 2 * size + mmap.PAGESIZE)
            self._map = mmap.mmap(self._memory, 0)
        return self._map

    def send(self, message: Any) -> None:
        buffers: list[pickle.PickleBuffer] = []
        rest = pickle.dumps(message, protocol=5, buffer_callback=buffers.append)
        raw = [buffer.raw() for buffer in buffers]
        bounds = list(accumulate((view.nbytes for view in raw), initial=0))
        shared = self._at_least(bounds[-1])
        for view, start in zip(raw, bounds, strict=False):
            shared[start : start + view.nbytes] = view
        self.connection.send_bytes(pickle.dumps((rest, bounds)))

    def receive(self) -> Any:
        rest, bounds = pickle.loads(self.connection.recv_bytes())
        with memoryview(self._at_least(bounds[-1])) as shared:
            return pickle.loads(rest, buffers=[bytearray(shared[start:end]) for start, end in pairwise(bounds)])

    def close(self) -> None:
        self.connection.close()
        os.close(self._memory)
        self._map = None
