"""Lets a policy that learned from a table take observations by column name, and use words for categories."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from reinforge.core.settings import suggestion
from reinforge.spaces.columns import TRUTH_VALUES, Column, spelled
from reinforge.spaces.leaves import children
from reinforge.spaces.spec import AgentSpec
from reinforge.spaces.violation import SpaceViolation

# `3.600` is left out, as it means different numbers in different tables.
_CLEAR_NUMBER = re.compile(r"[-+]?(?![1-9]\d{0,2}\.\d{3}$)\d+(\.\d+)?")


def unseen_word(column: Column, word: object) -> str:
    """Returns the message for a word that is not among a column's categories."""
    hint = suggestion(word, column.words).removesuffix(".")
    return f"'{column.name}' holds {word!r:.80}, which is not a word that the policy was trained on. {hint}"


def _value(column: Column, cell: Any) -> Any:
    if column.words:
        if isinstance(cell, np.generic | np.ndarray) and cell.size == 1:
            word = cell.item()
        else:
            word = cell
        if isinstance(word, str) and spelled(word) in column.words:
            return column.words.index(spelled(word))
        if isinstance(word, int | float) and word in column.labels:
            return column.labels.index(word)
        raise SpaceViolation(unseen_word(column, word))
    if isinstance(cell, str) and column.unit and column.unit in cell:
        number = cell.replace(column.unit, "", 1).strip()
        if _CLEAR_NUMBER.fullmatch(number):
            cell = float(number)
    if isinstance(cell, str):
        # Text such as 3.600 means different numbers in different tables. What NumPy made of a number is clear.
        if cell.strip().lower() not in TRUTH_VALUES and not isinstance(cell, np.str_):
            raise SpaceViolation(f"'{column.name}' should hold a number, but is the text {cell!r:.80}")
        cell = TRUTH_VALUES.get(cell.strip().lower(), cell)
    try:
        return np.asarray(cell, np.float64).reshape(column.size)
    except (TypeError, ValueError):
        if column.size == 1:
            wanted = "a number"
        else:
            wanted = f"{column.size} numbers"
        raise SpaceViolation(f"'{column.name}' should hold {wanted}, but is {cell!r:.80}") from None


def _has_names(row: Any) -> bool:
    """Returns whether a pandas row has column names. One that is only numbered is read by position."""
    if not hasattr(row, "keys"):
        return False
    labels = list(row.keys())
    return any(isinstance(label, str) for label in labels)


def _cells_in_order(row: Any) -> Sequence[Any]:
    """Returns the values of a row that has no column names."""
    if isinstance(row, np.ndarray):
        return list(np.atleast_1d(row))
    if isinstance(row, list | tuple):
        return row
    if hasattr(row, "keys"):
        return list(row)
    return [row]


def observation_in_space(agent: AgentSpec, given: Any) -> Any:
    """Converts a table row, given by column name or in column order, into a member of the observation space."""
    if agent.columns is None:
        return given
    columns = agent.columns.observation
    space = agent.observation_space
    names = [column.name for column in columns]
    named = isinstance(given, Mapping) or _has_names(given)
    if any(column.words for column in columns):
        if not named:
            cells = _cells_in_order(given)
            if len(cells) != len(names):
                raise SpaceViolation(
                    f"the observation should have one value for each of the columns {', '.join(names)}"
                )
            given = dict(zip(names, cells, strict=True))
        return {column.name: _value(column, given[column.name]) for column in columns if column.name in given}
    if not named or children(space) is not None:
        return given
    missing = [name for name in names if name not in given]
    if missing:
        raise SpaceViolation(f"the observation lacks '{missing[0]}'. Its columns are {', '.join(names)}")
    return np.concatenate([_value(column, given[column.name]) for column in columns]).reshape(space.shape or ())


def action_in_words(agent: AgentSpec, action: Any) -> Any:
    """Returns the action with its categories as words. Several action columns give a dict by column name."""
    if agent.columns is None or not any(column.words for column in agent.columns.action):
        return action
    columns = agent.columns.action
    if len(columns) == 1:
        return columns[0].labels[action]
    by_name = {}
    for column in columns:
        value = action[column.name]
        if column.size == 1:
            value = value.item()
        if column.words:
            value = column.labels[value]
        by_name[column.name] = value
    return by_name
