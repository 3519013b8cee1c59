"""The replay buffer: a table of fixed capacity, whose newest rows replace its oldest."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from reinforge.capture.loops import compiled
from reinforge.core.errors import SettingsError
from reinforge.data.replay.frames import FrameStore, is_stacked, may_be_stacked
from reinforge.data.table import Table
from reinforge.spaces.leaves import Array, Arrays

_MOVED_TOGETHER = 4096
_BOOKKEEPING = {
    "stream": np.int64,
    "next": np.int64,
    "previous": np.int64,
    "reward": np.float32,
    "terminated": np.bool_,
}


@compiled
def _place(of_rollout: Array, serial: Array, written: int, successor: Array, predecessor: Array) -> int:
    """Numbers the rollout's new rows in `serial` from `written` on, and returns the next number.

    It unlinks the buffer's rows that they replace, and links them as `of_rollout`, the rollout's column `next`, says.
    """
    capacity = len(successor)
    for row in range(len(serial)):
        if serial[row] < 0:
            place = written % capacity
            if written >= capacity and successor[place] >= 0:
                predecessor[successor[place]] = -1
            successor[place] = -1
            predecessor[place] = -1
            serial[row] = written
            written += 1
    for row in range(len(serial)):
        if of_rollout[row] >= 0:
            place = serial[row] % capacity
            following = serial[of_rollout[row]] % capacity
            successor[place] = following
            predecessor[following] = place
    return written


class ReplayBuffer(Table):
    """A circular table of linked rows.

    `example` has one row of each column to keep. The last row of an unfinished trajectory is open: it is stored without
    the columns in `filled_later`, such as its action, and the next rollout repeats it with them.

    A row is always older than its successor, so `next` never points at a row that was overwritten.
    """

    def __init__(
        self,
        example: Arrays,
        filled_later: list[str],
        capacity: int,
        extra: Sequence[str] = (),
        check_size: Callable[[int, int], None] = lambda capacity, row_bytes: None,
    ) -> None:
        """`extra` names further columns to keep. `check_size` may refuse the memory that the rows will need."""
        self._example = example
        self._extra = extra
        self._check_size = check_size
        # The first rollout shows which columns are stacked frames. Until then, all that could be are taken to be.
        plain = "memory", "mask", *filled_later
        self._candidates = [name for name, row in example.items() if may_be_stacked(row) and name not in plain]
        check_size(capacity, self._row_bytes(self._candidates))
        self._stacks: dict[str, FrameStore] = {}
        super().__init__({name: np.zeros(capacity, dtype) for name, dtype in _BOOKKEEPING.items()})
        self._filled_later = [*filled_later, *extra]
        self.capacity = capacity
        self.written = 0
        """The number of rows stored so far, including those that were overwritten."""
        # The open row of each unfinished trajectory: the value of `written` when it was stored, and its step.
        self._open: dict[int, tuple[int, int]] = {}

    def _row_bytes(self, stacked: Collection[str]) -> int:
        total = sum(np.dtype(dtype).itemsize for dtype in _BOOKKEEPING.values())
        for name, row in self._example.items():
            if name in stacked:
                # A row adds one frame, and has an int32 index for each frame of its stack.
                total += row[0, 0].nbytes + 4 * row.shape[1]
            else:
                total += row.nbytes
        return total

    def _allocate(self, rows: Arrays, stacked: Collection[str]) -> None:
        missing = [name for name in self._extra if name not in rows]
        if missing:
            raise SettingsError(f"algorithm: the rollout has no column '{missing[0]}' for the replay buffer to keep")
        self._example = self._example | {name: rows[name][:1] for name in self._extra}
        self._check_size(self.capacity, self._row_bytes(stacked))
        for name, row in self._example.items():
            if name in stacked:
                self._stacks[name] = FrameStore(row, self.capacity)
            else:
                self.columns[name] = np.zeros((self.capacity, *row.shape[1:]), row.dtype)

    def gather(self, names: Iterable[str], index: Array) -> Arrays:
        stacks = self._stacks
        columns = self.columns
        gathered = {}
        for name in names:
            if name in stacks:
                gathered[name] = stacks[name].take(index)
            else:
                gathered[name] = columns[name].take(index, 0)
        return gathered

    def __len__(self) -> int:
        return min(self.written, self.capacity)

    @property
    def trainable(self) -> Array:
        return self["next"][: len(self)] >= 0

    def append(self, rollout: Table) -> Array:
        """Stores a rollout, and returns the index in the buffer of each of its rows.

        A row that repeats an open row completes that row and takes no new space.
        """
        if len(rollout) > self.capacity:
            rollout = rollout.select(np.arange(len(rollout) - self.capacity, len(rollout)))
        if not self.written:
            self._allocate(
                rollout.columns, [name for name in self._candidates if is_stacked(rollout[name], rollout["next"])]
            )
        serial = self._join(rollout)
        joined = (serial >= 0).nonzero()[0]
        fresh = (serial < 0).nonzero()[0]
        self.written = _place(rollout["next"], serial, self.written, self["next"], self["previous"])
        place = serial % self.capacity
        replaced = place[fresh]
        for name, column in self.columns.items():
            if name not in ("next", "previous"):
                column[replaced] = rollout[name].take(fresh, 0)
        for name in self._filled_later:
            self[name][place[joined]] = rollout[name].take(joined, 0)
        for name, store in self._stacks.items():
            store.write(replaced, rollout[name].take(fresh, 0), self["previous"][replaced])
        for row in rollout.open_rows().tolist():
            self._open[int(rollout["stream"][row])] = int(serial[row]), int(rollout["step"][row])
        return place

    def _join(self, rollout: Table) -> Array:
        """Returns, for each row that repeats an open row, the value of `written` when that was stored, and else -1."""
        # Forget the open rows that this rollout may overwrite. In time, this also drops those of envs that were lost.
        oldest = self.written + len(rollout) - self.capacity
        self._open = {stream: found for stream, found in self._open.items() if found[0] >= oldest}
        serial = np.full(len(rollout), -1)
        for row in rollout.first_rows().tolist():
            written, step = self._open.pop(int(rollout["stream"][row]), (-1, -1))
            if step == rollout["step"][row]:
                serial[row] = written
        return serial

    def trajectories_of(self, state: Mapping[str, Any], shard: int, shards: int) -> Iterator[Table]:
        """Yields one share of a stored buffer's trajectories, oldest first, in tables that `append` takes."""
        stored = ReplayBuffer(self._example, [], state["capacity"], self._extra)
        stored._candidates = self._candidates
        stored.load_state_dict(state)
        rows = np.arange(stored.written - len(stored), stored.written) % stored.capacity
        rows = rows[stored["stream"][rows] % shards == shard]
        _, first, trajectory = np.unique(stored["stream"][rows], return_index=True, return_inverse=True)
        began = first[trajectory]
        rows, began = rows[np.argsort(began, kind="stable")], np.sort(began)
        for part in np.split(rows, np.unique(np.searchsorted(began, began[::_MOVED_TOGETHER]))[1:]):
            if len(part):
                table = stored.select(part)
                table.columns |= stored.gather(stored._stacks, part)
                table["last"], table["step"] = np.ones(len(part), np.bool_), np.zeros(len(part), np.int64)
                yield table

    def state_dict(self) -> dict[str, Any]:
        return {
            "columns": {name: column[: len(self)] for name, column in self.columns.items()},
            "stacks": {name: store.state_dict(len(self)) for name, store in self._stacks.items()},
            "capacity": self.capacity,
            "written": self.written,
            "open": [[stream, *found] for stream, found in self._open.items()],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.written = state["written"]
        if self.written:
            self._load_rows(state["columns"], state["stacks"])
        self._open = {stream: (written, step) for stream, written, step in state["open"]}

    def _load_rows(self, columns: Arrays, stacks: Mapping[str, Any]) -> None:
        self._allocate(columns, list(stacks))
        for name, column in self.columns.items():
            column[: len(self)] = columns[name]
        for name, stored in stacks.items():
            self._stacks[name].load_state_dict(stored)


def with_trajectories_closed(state: Mapping[str, Any], number: int, buffers: int) -> dict[str, Any]:
    """Returns the state of one of several buffers, changed so that no new trajectory continues one of its own."""
    columns = dict(state["columns"])
    if "stream" in columns:
        # The ids of new trajectories start from 0 again, so the old ones get negative ids.
        columns["stream"] = -1 - number - buffers * np.unique(columns["stream"], return_inverse=True)[1]
    return {**state, "columns": columns, "open": []}
