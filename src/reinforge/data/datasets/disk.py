"""Columns that grow on disk and are then memory-mapped, so that a dataset may be larger than memory."""

import tempfile
from collections.abc import Callable, Iterator
from typing import IO, NamedTuple

import numpy as np

from reinforge.core.errors import DatasetError
from reinforge.data.table import Table, link
from reinforge.spaces import AgentSpec
from reinforge.spaces.leaves import Array, Arrays, Leaf, Simplex, choices
from reinforge.spaces.masks import MaskReader
from reinforge.spaces.ragged import is_ragged

_CHUNK_BYTES = 1 << 24

Tell = Callable[[int, str], None]
"""A callback that takes a logging level and a remark on the data.

INFO describes the data, and DEBUG is for a doubt that is too small for a warning.
"""


class DiskColumns:
    """Columns that are appended to temporary files.

    The files have no names, so they vanish with the last array that maps them. Ragged columns stay in memory.
    """

    def __init__(self) -> None:
        self._files: dict[str, tuple[IO[bytes], np.dtype[np.generic], tuple[int, ...]]] = {}
        self._ragged: dict[str, list[Array]] = {}
        self.rows = 0

    def append(self, columns: Arrays) -> None:
        """Adds rows. Each call must give the same columns."""
        try:
            for name, column in columns.items():
                if is_ragged(column):
                    self._ragged.setdefault(name, []).append(column)
                    continue
                if name not in self._files:
                    self._files[name] = tempfile.TemporaryFile(), column.dtype, column.shape[1:]  # noqa: SIM115
                file, dtype, _ = self._files[name]
                file.seek(0, 2)
                file.write(np.ascontiguousarray(column, dtype).data)
                file.flush()
        except OSError as error:
            raise DatasetError(
                f"cannot unpack the dataset into {tempfile.gettempdir()}: {error}. Set TMPDIR."
            ) from None
        self.rows += len(column)

    def columns(self) -> Arrays:
        """Returns all rows so far. Writing to a column changes its file."""
        mapped = {
            name: np.memmap(file, dtype, "r+", shape=(self.rows, *shape))
            for name, (file, dtype, shape) in self._files.items()
        }
        ragged = {name: np.concatenate(parts) for name, parts in self._ragged.items()}
        return {name: np.asarray(column) for name, column in mapped.items()} | ragged


def mapped_like(example: Array, rows: int) -> Array:
    """Returns a column of this many rows in a temporary file, with the dtype and row shape of `example`."""
    with tempfile.TemporaryFile() as file:
        return np.asarray(np.memmap(file, example.dtype, "w+", shape=(rows, *example.shape[1:])))


def chunks(rows: Array, columns: Arrays) -> Iterator[Array]:
    """Splits the row indices into pieces whose data fits comfortably in memory."""
    size = max(_CHUNK_BYTES // sum(column[:1].nbytes for column in columns.values()), 1)
    return (rows[start : start + size] for start in range(0, len(rows), size))


class Dataset(NamedTuple):
    """A table of linked rows with the agent's spaces. Observations and actions are in the env's own form."""

    agent: AgentSpec
    table: Table


def linked(columns: Arrays) -> Table:
    """Builds a linked table from the columns `stream`, `terminated` and `earned`.

    `earned` is the reward that followed a row's action. It moves to the `reward` column of the next row. The last
    step of an episode that was cut off has no next row, and keeps it as `last_reward`. NaN means that there is none.
    """
    earned = columns.pop("earned")
    table = Table(columns)
    table["next"] = link(table["stream"])
    rows = np.flatnonzero(table.trainable)
    if not len(rows):
        raise DatasetError("the dataset has no step whose outcome is known.")
    table["previous"] = np.full(len(table), -1)
    table["reward"] = np.zeros(len(table), np.float32)
    table["previous"][table["next"][rows]] = rows
    table["reward"][table["next"][rows]] = earned[rows]
    table["last_reward"] = np.where(table.trainable | table["terminated"], np.nan, earned).astype(np.float32)
    return table


def earned_rewards(table: Table) -> Array:
    """Returns the reward that followed each row's action, or NaN for a row without one."""
    return np.where(table.trainable, table["reward"][table["next"]], table["last_reward"]).astype(np.float64)


def outside(leaf: Leaf, values: Array) -> Array:
    """Returns, for each row, whether its value lies outside the leaf's space."""
    found = choices(leaf.space)
    if found:
        low = found[0]
        high = found[0] + found[1] - 1
    else:
        low, high = (getattr(leaf.space, end).astype(np.float64) for end in ("low", "high"))
    # A float32 bound that was written as text may be slightly off.
    slack = 1e-6 * np.maximum(np.abs(values), 1) * (leaf.dtype.kind == "f")
    wrong = ~np.isfinite(values) | (values < low - slack) | (values > high + slack)
    if leaf.dtype.kind != "f":
        wrong |= values % 1 != 0
    if isinstance(leaf.space, Simplex):
        wrong |= np.abs(values.sum(-1, keepdims=True) - 1) > 1e-3
    return np.asarray(wrong.reshape(len(values), -1).any(1))


def check_actions(agent: AgentSpec, columns: Arrays, rows: Array, where: Callable[[int], str]) -> None:
    """Raises unless the action in each of these rows is in its space and allowed by its mask."""
    for part in chunks(rows, columns):
        if agent.mask:
            masks = MaskReader(agent).split(columns["mask"][part])
        else:
            masks = []
        taken = list[Array]()
        for leaf in agent.action_leaves:
            values = columns[leaf.name][part]
            wrong = outside(leaf, values)
            problem = f"is outside {leaf.space}"
            found = choices(leaf.space) if masks else None
            if found and not wrong.any():
                problem = "is illegal by its mask"
                for element in (values.reshape(len(part), -1).astype(np.int64) - found[0].ravel()).T:
                    mask = masks[len(taken)]
                    taken.append(element)
                    wrong |= ~mask[np.arange(len(part)), *taken[1 - mask.ndim :]]
            if wrong.any():
                row = int(wrong.argmax())
                shown = np.array2string(values[row], formatter={"float_kind": "{:g}".format})
                raise DatasetError(f"{where(int(part[row]))}: the {leaf.name} {shown} {problem}.")
