"""Ragged columns, whose rows hold different numbers of items.

Such a column has the dtype `object`, and each of its cells is an array [items, ...]. A cell may itself be ragged. So a
row takes only the memory of its own items, and is padded just before a network reads it.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from reinforge.spaces.leaves import Array

_FEWEST = 8


def is_ragged(column: Any) -> bool:
    return isinstance(column, np.ndarray) and column.dtype.kind == "O"


def ragged(cells: Iterable[Array]) -> Array:
    """Returns a ragged column [rows] with these cells."""
    return np.fromiter(cells, object)


def stacked(rows: list[Array], as_ragged: bool) -> Array:
    """Returns the rows as one column, which is ragged or an ordinary array [rows, ...]."""
    if as_ragged:
        return ragged(rows)
    return np.stack(rows)


def flattened(column: Array) -> tuple[Array, Array]:
    """Returns the number of items in each cell, and all the items in one array."""
    cells = column.ravel().tolist()
    lengths = np.fromiter(map(len, cells), np.int64, len(cells)).reshape(column.shape)
    if not cells:
        return lengths, np.zeros(0)
    return lengths, np.concatenate(cells)


def unflattened(lengths: Array, items: Array) -> Array:
    """Undoes `flattened`."""
    ends = np.cumsum(lengths).tolist()
    cells = (items[end - length : end].copy() for length, end in zip(lengths.ravel().tolist(), ends, strict=True))
    return ragged(cells).reshape(lengths.shape)


def padded_length(count: int) -> int:
    """Rounds up to 8, 12, 16, 24, 32, 48 and so on, since each size that a network gets is captured by itself."""
    power = 1 << max(count - 1, _FEWEST - 1).bit_length()
    if _FEWEST < count <= power * 3 // 4:
        return power * 3 // 4
    return power


def padded(column: Array) -> Array:
    """Returns a ragged column as an ordinary array with an axis for the items. The padding is zeros."""
    lengths, items = flattened(column)
    if is_ragged(items):
        items = padded(items)
    is_item = np.arange(padded_length(int(lengths.max()))) < lengths[..., None]
    result = np.zeros((*is_item.shape, *items.shape[1:]), items.dtype)
    result[is_item] = items
    return result


def all_padded(columns: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the columns with each ragged one padded to [rows, items, ...]."""
    return {name: padded(column) if is_ragged(column) else column for name, column in columns.items()}


def same_values(first: Any, second: Any) -> bool:
    """Returns whether two columns are equal, even if they are ragged."""
    if is_ragged(first) and is_ragged(second):
        return all(map(same_values, flattened(first), flattened(second)))
    return np.array_equal(first, second)
