"""Works out which columns of a table hold what: their names in each file, their sizes and their categories."""

import math
import re
import unicodedata
from collections.abc import Sequence
from logging import DEBUG, INFO
from pathlib import Path
from typing import Any

import pyarrow.compute as pc

from reinforge.core.contract import AgentSpec
from reinforge.core.contract.columns import Column, Columns, spelled
from reinforge.core.contract.keys import key_places
from reinforge.core.errors import DatasetError
from reinforge.core.settings import suggestion
from reinforge.core.spaces import Array
from reinforge.data.datasets import names as naming
from reinforge.data.datasets import notation
from reinforge.data.datasets.cells import Cells, matching
from reinforge.data.datasets.disk import Tell
from reinforge.data.datasets.settings import DatasetSettings

_INPUTS = ("observation", "action", "mask")
_SETTINGS = (*_INPUTS, "reward", "end", "cut", "episode", "time", "probability")
_MOST_WORDS = 1000


def _patterns(settings: DatasetSettings, setting: str) -> list[str]:
    given = getattr(settings, setting)
    return [given] if isinstance(given, str) else list(given or ())


class Sheet:
    """One file of a dataset, with the names of the columns that each dataset setting selects in it."""

    def __init__(
        self, path: str, settings: DatasetSettings, agent: AgentSpec | None, before: Columns | None, tell: Tell
    ) -> None:
        """Opens the file and selects its columns.

        `agent` gives the spaces, if they are known. `before` gives earlier columns that this file's must correspond to.
        """
        given = {setting: patterns for setting in _SETTINGS if (patterns := _patterns(settings, setting))}
        landmarks = [it for patterns in given.values() for it in patterns]
        landmarks += [before.observation[0].name, before.action[0].name] if before else []
        self.cells = cells = Cells(Path(path), list(dict.fromkeys(landmarks)), settings.decimal)
        self.names: dict[str, list[str]] = {}
        for setting, patterns in given.items():
            earlier: Sequence[Column] = getattr(before, setting, ())
            matches = matching(patterns, cells.names)
            found = [name for names in matches for name in names]
            is_default = getattr(settings, setting) == type(settings).model_fields[setting].default
            if is_default and (implied := self._implied(setting, found, agent, earlier, given)):
                found = implied
            elif missing := [pattern for pattern, names in zip(patterns, matches, strict=True) if not names]:
                is_garbled = "\ufffd" in "".join(cells.names)
                hint = "Save the file as UTF-8." if is_garbled else suggestion(missing[0], cells.names)
                hint += " If it has none, set this to null." * (setting in ("reward", "end", "episode"))
                raise DatasetError(f"dataset.{setting}: {path} has no column '{missing[0]}'. {hint}")
            elif not earlier and len(patterns) == 1:
                naming.warn_if_misnumbered(found, setting, tell)
            self.names[setting] = naming.as_before(found, earlier, setting, tell) if earlier else found
        self._check()
        if (head := next(cells.batches(self.used, cells.scalars), None)) is None:
            raise DatasetError(f"{path} has no rows below its header.")
        self.head, self.head_rows = head

    @property
    def used(self) -> list[str]:
        return [name for names in self.names.values() for name in names]

    def _implied(
        self,
        setting: str,
        found: list[str],
        agent: AgentSpec | None,
        earlier: Sequence[Column],
        given: dict[str, list[str]],
    ) -> list[str]:
        """Returns the columns for a setting left at its default.

        They are the columns that a policy learned from, or else those named after the env's keys.
        """
        if earlier:
            same = [naming.same_name(it.name, self.cells.names) for it in earlier]
            return [] if None in same or set(same) <= set(found) else [name for name in same if name]
        if agent is None or setting not in ("observation", "action"):
            return []
        leaves = getattr(agent, f"{setting}_leaves")
        others = [it for other, patterns in given.items() if other not in (setting, "time") for it in patterns]
        free = [name for name in self.cells.names if not any(matching(others, [name]))]
        here, anywhere = (key_places(names, leaves, setting) for names in (found, free))
        covers = [len({place[0] for place in it.values()}) == len(leaves) for it in (here, anywhere)]
        fills = len(found) == sum(math.prod(leaf.shape) for leaf in leaves)
        return list(anywhere) if covers == [False, True] and not fills else []

    def _check(self) -> None:
        path, header = self.cells.path, self.cells.names
        likely = [it for it in header if "truncat" in it.lower()]
        if likely and "episode" not in self.names and "cut" not in self.names:
            raise DatasetError(f"{path}: the column '{likely[0]}' seems to end episodes too. Name it as dataset.cut.")
        if len(time := self.names.get("time", [])) > 1:
            raise DatasetError(f"dataset.time: should name one column, but matches {', '.join(time)}.")
        # The time column may also be part of the observation.
        used = [name for setting, names in self.names.items() if setting != "time" for name in names]
        if twice := [name for name in self.used if used.count(name) > 1 or header.count(name) > 1]:
            raise DatasetError(f"{path}: the column '{twice[0]}' is there twice, or two settings name it.")


def _collect_words(cells: Cells, name: str, batch: Any, rows: Array, known: dict[str, str]) -> None:
    """Adds the batch's words to `known`, and raises for a number or for two spellings of one word.

    Each word's key ignores case, character width and a final period.
    """
    column = cells.present(batch, name, rows).cast("string")
    for word in column.unique().to_pylist():
        plain = " ".join(unicodedata.normalize("NFKC", word).casefold().removesuffix(".").split())
        if re.match(notation.NUMBER, word):
            problem = f"holds the number {word}, but mostly words. Write all as numbers, or all as words"
        elif known.setdefault(plain, spelled(word)) != spelled(word):
            spellings = f"{word!r}, and elsewhere {known[plain]!r}"
            problem = f"holds {spellings}. Spell them alike, or rename one if they mean different things"
        elif len(known) > _MOST_WORDS:
            problem = f"holds over {_MOST_WORDS:,} different words, too many for categories. Leave the column out"
        else:
            continue
        raise cells.fail(rows[pc.index(column, word).as_py()], f"'{name}' {problem}")


def _vocabularies(sheets: Sequence[Sheet], worded: list[tuple[str, int]]) -> dict[tuple[str, int], tuple[str, ...]]:
    """Returns the words of each categorical column, sorted so that the order of rows and files never matters."""
    found: dict[tuple[str, int], dict[str, str]] = {key: {} for key in worded}
    for sheet in sheets if worded else ():
        names = {key: sheet.names[key[0]][key[1]] for key in worded}
        for batch, rows in sheet.cells.batches(list(names.values())):
            for key, name in names.items():
                _collect_words(sheet.cells, name, batch, rows, found[key])
    return {key: tuple(sorted(words.values())) for key, words in found.items()}


def _measure(sheet: Sheet, setting: str, name: str) -> Column | None:
    """Returns the column with its size, or None if it holds words."""
    if setting != "mask" and notation.holds_words(sheet.head.column(name)):
        return None
    return Column(name=name, size=sheet.cells.numbers(sheet.head[:1], name, sheet.head_rows[:1]).shape[1])


def _first_columns(sheet: Sheet, agent: AgentSpec | None, tell: Tell) -> tuple[Columns, list[tuple[str, int]]]:
    """Returns the columns in their final order, and the positions of those whose words are still to be collected."""
    found, worded = {}, []
    for setting in _INPUTS:
        columns = []
        for at, name in enumerate(sheet.names.get(setting, ())):
            if (column := _measure(sheet, setting, name)) is None:
                if agent is not None:
                    problem = f"'{name}' holds words, such as {sheet.head.column(name).drop_null()[0].as_py()!r}"
                    raise DatasetError(
                        f"{sheet.cells.path}: {problem}, and nothing says which of the env's numbers each one means. "
                        "Write those numbers in the column, or train without `env` and `init_from`."
                    )
                worded.append((setting, at))
            columns.append(column or Column(name=name))
        if agent is not None and setting != "mask":
            columns = naming.by_keys(columns, getattr(agent, f"{setting}_leaves"), setting, tell)
        found[setting] = tuple(columns)
    return Columns(**found), worded


def _reorder(sheets: Sequence[Sheet], setting: str, old: Sequence[Column], new: Sequence[Column]) -> None:
    for sheet in sheets if new else ():
        sheet.names[setting] = [sheet.names[setting][old.index(it)] for it in new]


def _same_names(sheet: Sheet, first: Sheet) -> None:
    """Raises if a file lacks a column of the first file. Within one dataset that is a mistake, not a renaming."""
    for setting in _INPUTS:
        for name in first.names.get(setting, ()):
            if naming.same_name(name, sheet.names[setting]) is None:
                raise DatasetError(f"{sheet.cells.path} has no column '{name}', which {first.cells.path} has.")


def lay_out(settings: DatasetSettings, agent: AgentSpec | None, tell: Tell) -> tuple[list[Sheet], Columns]:
    """Returns the dataset's files and its columns. Each file's selected names match the columns one to one."""
    before = agent.columns if agent else None
    first = Sheet(settings.path[0], settings, agent, before, tell)
    worded: list[tuple[str, int]] = []
    if before and all(len(first.names.get(it, ())) == len(getattr(before, it)) for it in _INPUTS):
        renamed = {it: zip(getattr(before, it), first.names.get(it, ()), strict=True) for it in _INPUTS}
        columns = Columns(
            **{key: [it.model_copy(update={"name": name}) for it, name in pairs] for key, pairs in renamed.items()}
        )
    elif before and before.words:
        names = ", ".join(it.name for key in _INPUTS for it in getattr(before, key))
        raise DatasetError(f"{settings.path[0]}: the policy learned from the columns {names}, and needs them all.")
    else:
        columns, worded = _first_columns(first, agent, tell)
        first.names |= {key: [it.name for it in getattr(columns, key)] for key in _INPUTS if key in first.names}
    sheets = [first, *(Sheet(path, settings, agent, columns, tell) for path in settings.path[1:])]
    for sheet in sheets[1:]:
        _same_names(sheet, first)

    parts = {setting: list(getattr(columns, setting)) for setting in _INPUTS}
    for (setting, at), words in _vocabularies(sheets, worded).items():
        parts[setting][at] = column = Column(name=parts[setting][at].name, words=words)
        shown = ", ".join(words[:12]) + ", ..." * (len(words) > 12)
        tell(INFO, f"'{column.name}' holds {len(words):,} categories: {shown}")
    if parts["mask"] and any(setting == "action" for setting, _ in worded):
        if len(parts["action"]) > 1:
            raise DatasetError("dataset.mask: works with one action column of words. Write these actions as numbers.")
        parts["mask"] = naming.by_words(parts["mask"], parts["action"][0].words)
        _reorder(sheets, "mask", columns.mask, parts["mask"])
    tell(INFO, f"An observation is these columns, in this order: {', '.join(first.names['observation'])}")
    if unused := [name for name in first.cells.names if name and name not in first.used]:
        tell(DEBUG, f"These columns are not used: {', '.join(unused)}.")
    return sheets, Columns(**parts)
