"""Stores a column of stacked frames so that each frame takes memory once, although several rows show it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from reinforge.spaces.leaves import Array

# A smaller frame would take little more memory than its index does.
_SMALLEST_FRAME = 64
_DEEPEST_STACK = 64


def may_be_stacked(row: Array) -> bool:
    """Returns whether a row [1, ...] has the shape of several frames."""
    return row.ndim > 2 and 1 < row.shape[1] <= _DEEPEST_STACK and row[0, 0].nbytes >= _SMALLEST_FRAME


def is_stacked(column: Array, successor: Array) -> bool:
    """Returns whether each row's successor drops its oldest frame and adds a new one."""
    rows = np.flatnonzero(successor >= 0)
    return all(np.array_equal(column[row, 1:], column[successor[row], :-1]) for row in rows)


class FrameStore:
    """Each row has the indices of its frames, and a frame's memory is reused once no row refers to it.

    Frames are shared only where they are equal, so any column is stored without loss.
    """

    def __init__(self, example: Array, capacity: int) -> None:
        self._index = np.full((capacity, example.shape[1]), -1, np.int32)
        # The system gives memory to these frames only when they are first written.
        self._frames = np.zeros((capacity + capacity // 64 + example.shape[1], *example.shape[2:]), example.dtype)
        self._users = np.zeros(len(self._frames), np.int32)
        self._free: list[int] = []
        self._used = 0

    def take(self, rows: Array) -> Array:
        """Returns the stacks of these rows, as [*rows.shape, frames, ...]."""
        return self._frames.take(self._index[rows], axis=0)

    def _add(self, frame: Array) -> int:
        if self._free:
            place = self._free.pop()
        else:
            place = self._used
            self._used += 1
            self._make_room(self._used)
        self._frames[place] = frame
        return place

    def _make_room(self, count: int) -> None:
        if count > len(self._frames):
            size = count + count // 16
            # Resizing in place needs no second copy of what may be gigabytes.
            self._frames.resize((size, *self._frames.shape[1:]), refcheck=False)
            self._users.resize(size, refcheck=False)

    def write(self, places: Array, stacks: Array, predecessors: Array) -> None:
        """Replaces these rows, in order. Each row's predecessor, or -1, must have been written before it."""
        old = self._index[places].ravel()
        old = old[old >= 0]
        np.subtract.at(self._users, old, 1)
        self._free += np.unique(old[self._users[old] == 0]).tolist()
        for place, stack, before in zip(places.tolist(), stacks, predecessors.tolist(), strict=True):
            own: list[int] = []
            if before >= 0 and self._frames[self._index[before, 1:]].tobytes() == stack[:-1].tobytes():
                own = self._index[before, 1:].tolist()
            for frame in stack[len(own) :]:
                # An episode's first stack usually repeats one frame.
                if own and self._frames[own[-1]].tobytes() == frame.tobytes():
                    own.append(own[-1])
                else:
                    own.append(self._add(frame))
            self._index[place] = own
        np.add.at(self._users, self._index[places].ravel(), 1)

    def state_dict(self, rows: int) -> dict[str, Any]:
        return {"index": self._index[:rows], "frames": self._frames[: self._used]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._used = len(state["frames"])
        self._make_room(self._used)
        self._frames[: self._used], self._index[: len(state["index"])] = state["frames"], state["index"]
        self._users[:] = np.bincount(state["index"].ravel(), minlength=len(self._users))
        self._free = np.flatnonzero(self._users[: self._used] == 0).tolist()
