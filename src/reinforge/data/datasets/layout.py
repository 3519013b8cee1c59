"""Works out which columns of a table hold what: their names in each file, their sizes and their categories."""

import re
import unicodedata
from collections.abc import Sequence
from logging import DEBUG, INFO
from typing import Any

import pyarrow.compute as pc

from reinforge.core.errors import DatasetError
from reinforge.data.datasets import names as naming
from reinforge.data.datasets import notation, units
from reinforge.data.datasets.disk import Tell
from reinforge.data.datasets.features import listed
from reinforge.data.datasets.settings import DatasetSettings
from reinforge.data.datasets.sheet import Sheet
from reinforge.spaces import AgentSpec
from reinforge.spaces.columns import Column, Columns, spelled
from reinforge.spaces.leaves import Array

_INPUTS = ("observation", "action", "mask")
_MOST_WORDS = 1000


def _collect_words(sheet: Sheet, name: str, batch: Any, rows: Array, known: dict[str, str]) -> None:
    """Adds the batch's words to `known`, and raises for a number or for two spellings of one word.

    Each word's key ignores case, character width and a final period. `dataset.categories` takes labels as they are.
    """
    column = sheet.cells.words(batch, name, rows)
    is_declared = name in sheet.categories
    takes_numbers = is_declared or notation.holds_hashes(sheet.head.column(name))
    for word in column.unique().to_pylist():
        plain = " ".join(unicodedata.normalize("NFKC", word).casefold().removesuffix(".").split())
        key = spelled(word) if is_declared else plain
        if re.match(notation.NUMBER, word) and not takes_numbers:
            problem = f"holds the number {word}, but mostly words. If all are labels, list it in dataset.categories"
        elif known.setdefault(key, spelled(word)) != spelled(word):
            spellings = f"{word!r}, and elsewhere {known[key]!r}"
            problem = f"holds {spellings}. Spell them alike, or list the column in dataset.categories if they differ"
        elif len(known) > _MOST_WORDS:
            problem = f"holds over {_MOST_WORDS:,} different words, too many for categories. Leave the column out"
        else:
            continue
        raise sheet.cells.fail(rows[pc.index(column, word).as_py()], f"'{name}' {problem}")


def _vocabularies(sheets: Sequence[Sheet], worded: list[tuple[str, int]]) -> dict[tuple[str, int], tuple[str, ...]]:
    """Returns the words of each categorical column, sorted so that the order of rows and files never matters."""
    found: dict[tuple[str, int], dict[str, str]] = {key: {} for key in worded}
    if not worded:
        return {}
    for sheet in sheets:
        names = {key: sheet.names[key[0]][key[1]] for key in worded}
        for batch, rows in sheet.cells.batches(list(names.values())):
            for key, name in names.items():
                _collect_words(sheet, name, batch, rows, found[key])
    return {key: tuple(sorted(words.values())) for key, words in found.items()}


def _measure(sheet: Sheet, setting: str, name: str) -> Column | None:
    """Returns the column with its size, or None if it holds words."""
    if name in sheet.categories or (setting != "mask" and notation.holds_words(sheet.head.column(name))):
        return None
    unit = units.unit_of(sheet.head.column(name))
    first = sheet.cells.numbers(sheet.head[:1], name, sheet.head_rows[:1], may_be_labels=True, unit=unit)
    return Column(name=name, size=first.shape[1], unit=unit)


def _first_columns(sheet: Sheet, agent: AgentSpec | None) -> tuple[Columns, list[tuple[str, int]]]:
    """Returns the columns in their final order, and the positions of those whose words are still to be collected."""
    found = {}
    worded = []
    for setting in _INPUTS:
        columns = []
        for at, name in enumerate(sheet.names.get(setting, ())):
            column = _measure(sheet, setting, name)
            if column is None:
                if agent is not None:
                    problem = f"'{name}' holds words, such as {sheet.head.column(name).drop_null()[0].as_py()!r}"
                    raise DatasetError(
                        f"{sheet.cells.path}: {problem}, and nothing says which of the env's numbers each one means. "
                        "Write those numbers in the column, or train without `env` and `init_from`."
                    )
                worded.append((setting, at))
            elif column.unit == "%" and agent is not None:
                raise DatasetError(
                    f"{sheet.cells.path}: '{name}' holds percentages, and nothing says whether the env has 50 or 0.5 "
                    "for 50%. Write the env's numbers in the column."
                )
            columns.append(column or Column(name=name))
        if agent is not None and setting != "mask":
            columns = naming.by_keys(columns, getattr(agent, f"{setting}_leaves"), setting)
        found[setting] = tuple(columns)
    return Columns(**found), worded


def _reorder(sheets: Sequence[Sheet], setting: str, old: Sequence[Column], new: Sequence[Column]) -> None:
    if not new:
        return
    for sheet in sheets:
        sheet.names[setting] = [sheet.names[setting][old.index(column)] for column in new]


def lay_out(settings: DatasetSettings, agent: AgentSpec | None, tell: Tell) -> tuple[list[Sheet], Columns]:
    """Returns the dataset's files and its columns. Each file's selected names match the columns one to one."""
    before = agent.columns if agent else None
    first = Sheet(settings.path[0], settings, agent, before, tell)
    worded: list[tuple[str, int]] = []
    if before and all(len(first.names.get(setting, ())) == len(getattr(before, setting)) for setting in _INPUTS):
        renamed = {}
        for setting in _INPUTS:
            pairs = zip(getattr(before, setting), first.names.get(setting, ()), strict=True)
            renamed[setting] = [column.model_copy(update={"name": name}) for column, name in pairs]
        columns = Columns(**renamed)
    elif before and before.words:
        names = ", ".join(column.name for key in _INPUTS for column in getattr(before, key))
        raise DatasetError(f"{settings.path[0]}: the policy learned from the columns {names}, and needs them all.")
    else:
        columns, worded = _first_columns(first, agent)
        first.names |= {key: [column.name for column in getattr(columns, key)] for key in _INPUTS if key in first.names}
    sheets = [first, *(Sheet(path, settings, agent, columns, tell) for path in settings.path[1:])]

    parts = {setting: list(getattr(columns, setting)) for setting in _INPUTS}
    for (setting, at), words in _vocabularies(sheets, worded).items():
        column = Column(name=parts[setting][at].name, words=words)
        parts[setting][at] = column
        tell(INFO, f"'{column.name}' holds {len(words):,} categories: {listed(words)}")
    if parts["mask"] and any(setting == "action" for setting, _ in worded):
        if len(parts["action"]) > 1:
            raise DatasetError("dataset.mask: works with one action column of words. Write these actions as numbers.")
        parts["mask"] = naming.by_words(parts["mask"], parts["action"][0].words)
        _reorder(sheets, "mask", columns.mask, parts["mask"])
    tell(INFO, f"An observation is these columns, in this order: {', '.join(first.names['observation'])}")
    unused = [name for name in first.cells.names if name and name not in first.used]
    if unused:
        tell(DEBUG, f"These columns are not used: {', '.join(unused)}.")
    return sheets, Columns(**parts)
