"""Works out the action space of a table that has no env."""

from collections.abc import Sequence
from logging import INFO

import numpy as np
from gymnasium import spaces

from reinforge.core.errors import DatasetError
from reinforge.data.datasets.disk import Tell, chunks
from reinforge.data.datasets.settings import DatasetSettings
from reinforge.spaces.columns import Column
from reinforge.spaces.leaves import Array, Space

_MOST_CHOICES = 1000
_MOST_LEVELS = 20


def _levels(values: Array) -> Array | None:
    """Returns the distinct values, or None if there are too many for a choice among settings."""
    found = values[:0]
    for rows in chunks(np.arange(len(values)), {"": values}):
        found = np.union1d(found, values[rows])
        if len(found) > _MOST_LEVELS:
            return None
    return found


def _refuse_levels(name: str, values: Array, is_discrete: bool) -> None:
    """Raises for a column such as 100 and 5000, since the data does not say whether an action may lie between them."""
    levels = _levels(values)
    if levels is None or len(levels) < 2:
        return
    is_sparse = not is_discrete or 2 * len(levels) < levels[-1] - levels[0] + 1
    if is_sparse and len(values) >= 2 * len(levels):
        low, high = levels[[0, -1]]
        raise DatasetError(
            f"the action '{name}' is always one of {', '.join(f'{level:g}' for level in levels)}. If these are the "
            f"only choices, set dataset.categories={name}. If an action may lie between them, set "
            f"dataset.action_space, such as to {{low: {low:g}, high: {high:g}}}."
        )


def _inferred(columns: Sequence[Column], actions: Array) -> Space:
    """Returns the space that covers actions [rows, values], which is discrete if all are whole and close together."""
    low = actions.min(0)
    high = actions.max(0)
    parts = chunks(np.arange(len(actions)), {"action": actions})
    is_discrete = bool((high - low).max() < _MOST_CHOICES) and not any((actions[rows] % 1).any() for rows in parts)
    for column, end in zip(columns, np.cumsum([column.size for column in columns]), strict=True):
        if column.size == 1:
            _refuse_levels(column.name, actions[:, end - 1], is_discrete)
    if not is_discrete:
        constant = low == high
        return spaces.Box((low - constant).astype(np.float32), (high + constant).astype(np.float32))
    start = low.astype(np.int64)
    count = (high - low + 1).astype(np.int64)
    if len(count) == 1:
        return spaces.Discrete(count[0], start=start[0])
    return spaces.MultiDiscrete(count, start=start)


def action_space(settings: DatasetSettings, columns: Sequence[Column], actions: Array, tell: Tell) -> Space:
    """Returns one space for all columns, or a Dict with an entry for each if there are several and any holds words."""
    declared = settings.action_space
    if all(column.words for column in columns):
        settings.refuse_changed(["action_space"], "does not apply to actions that are words")

    def space_of(own: Sequence[Column], values: Array) -> Space:
        if own[0].words:
            return spaces.Discrete(len(own[0].words))
        if declared:
            return declared.space(values.shape[1])
        return _inferred(own, values)

    if len(columns) > 1 and any(column.words for column in columns):
        parts = np.split(actions, np.cumsum([column.size for column in columns])[:-1], 1)
        return spaces.Dict([(own.name, space_of([own], part)) for own, part in zip(columns, parts, strict=True)])
    space = space_of(columns, actions)
    if declared is None and not columns[0].words:
        tell(INFO, f"The actions cover {space}. To choose another range, set dataset.action_space or `env`.")
    return space
