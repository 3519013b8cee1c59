"""Reads the observation that followed an episode's last step, from columns such as `next_obs_0`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reinforge.data.datasets.notation import as_words
from reinforge.data.datasets.sheet import Sheet
from reinforge.spaces.columns import Column
from reinforge.spaces.leaves import Array, Arrays, concatenate

Read = Callable[[Sheet, Any, Array], Arrays]

_COMPARED = 100


def _is_usable(cells: Any, column: Column) -> Array:
    """Returns which cells hold a value. A word that no step starts from has no place among the categories."""
    if column.words:
        usable = pc.is_in(as_words(cells), pa.array(column.words))
    else:
        usable = cells.is_valid()
    return np.asarray(usable.to_numpy(zero_copy_only=False))


def _after(
    wanted: Array, sheets: Sequence[Sheet], observation: Sequence[Column], columns: Arrays, read: Read
) -> tuple[Array, Arrays]:
    """Returns those of the wanted rows that have a next observation, and these observations."""
    found = [wanted[:0]]
    parts = []
    for file, sheet in enumerate(sheets):
        own = wanted[columns["file"][wanted] == file]
        own = own[np.argsort(columns["row"][own])]
        numbers = columns["row"][own]
        names = sheet.next_observation()
        if not names or not len(own):
            continue
        for batch, rows in sheet.cells.batches(names):
            keep = np.isin(rows, numbers)
            for name, column in zip(names, observation, strict=True):
                keep &= _is_usable(batch.column(name), column)
            if keep.any():
                found.append(own[np.searchsorted(numbers, rows[keep])])
                parts.append(read(sheet, batch.filter(keep), rows[keep]))
    joined = {}
    if parts:
        joined = concatenate(parts)
    return np.concatenate(found), joined


def final_observations(
    last: Array, following: Array, sheets: Sequence[Sheet], observation: Sequence[Column], columns: Arrays, read: Read
) -> tuple[Array, Arrays]:
    """Returns those of the `last` rows whose next observation the table has, and these observations."""
    if not len(last):
        return last, {}
    # A column such as `next_holiday` may mean something else, which the rows that have a successor show.
    rows, found = _after(np.flatnonzero(following >= 0)[:_COMPARED], sheets, observation, columns, read)
    if any(np.isclose(own, columns[name][following[rows]], 1e-3, 1e-3).mean() < 0.9 for name, own in found.items()):
        return last[:0], {}
    return _after(last, sheets, observation, columns, read)
