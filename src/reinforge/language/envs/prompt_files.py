"""Reads a file of prompts or conversations into rows: a table, JSON, or text with one prompt on each line."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from reinforge.core.errors import DatasetError, SettingsError
from reinforge.core.extras import need
from reinforge.data.datasets.header import find_header, matching
from reinforge.data.datasets.settings import JSON_SUFFIXES, TABLE_SUFFIXES, format_suffix

_TEXT_SUFFIXES = (".txt", ".text", "")


class _Wanted(NamedTuple):
    """The columns of which a row must have one, and the setting that names another."""

    names: Sequence[str]
    setting: str

    @property
    def way_out(self) -> str:
        return f"If another column holds the prompt, name it as {self.setting}."

    def row(self, entry: dict[str, Any], where: str) -> dict[str, Any]:
        """Gives the column its plain name, as for a header `PROMPT`."""
        for wanted, found in zip(self.names, matching(self.names, list(entry)), strict=True):
            if len(found) == 1:
                prompt = entry[found[0]]
                if prompt is None or (isinstance(prompt, str) and not prompt.strip()):
                    raise SettingsError(f"{where}: the {wanted} is empty")
                return {wanted if name == found[0] else name: value for name, value in entry.items()}
        needed = " or ".join(f"`{name}`" for name in self.names)
        raise SettingsError(f"{where}: needs the column {needed}, but has {', '.join(entry) or 'none'}. {self.way_out}")


def _from_table(path: Path, wanted: _Wanted) -> list[dict[str, Any]]:
    from reinforge.data.datasets.cells import Cells

    try:
        cells = Cells(path, wanted.names)
    except DatasetError as error:
        raise SettingsError(f"{error} {wanted.way_out}" if "column" in str(error) else str(error)) from None
    for name in cells.names:
        if name and cells.names.count(name) > 1:
            raise SettingsError(f"{path}: the column '{name}' is there twice")
    return [
        wanted.row({name: cell for name, cell in zip(cells.names, own, strict=True) if name}, f"{path}, row {number}")
        for number, own in cells.records()
    ]


def _json_lines(path: Path, lines: Iterable[str]) -> list[Any]:
    entries = []
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                entries.append(json.loads(line))
        except json.JSONDecodeError as error:
            raise SettingsError(f"{path}: line {number} is not JSON: {error.msg}") from None
    return entries


def _from_json(path: Path, lines: list[str], wanted: _Wanted) -> list[dict[str, Any]]:
    """Reads one list, or one entry on each line. Both are found under either suffix."""
    try:
        entries = json.loads("".join(lines))
    except json.JSONDecodeError as error:
        if error.msg != "Extra data" and "".join(lines).strip():
            raise SettingsError(f"{path}: line {error.lineno} is not JSON: {error.msg}") from None
        entries = _json_lines(path, lines)
    if isinstance(entries, dict) and not any(matching(wanted.names, list(entries))):
        raise SettingsError(f"{path}: should hold a list of prompts, but holds an object with {', '.join(entries)}")
    is_conversation = isinstance(entries, list) and all(
        isinstance(entry, dict) and entry.keys() >= {"role", "content"} for entry in entries
    )
    if not isinstance(entries, list) or (entries and is_conversation):
        entries = [entries]
    return [
        wanted.row(entry if isinstance(entry, dict) else {wanted.names[0]: entry}, f"{path}, entry {number}")
        for number, entry in enumerate(entries, 1)
    ]


def _from_text(path: Path, wanted: _Wanted) -> list[dict[str, Any]]:
    from reinforge.data.datasets.text_files import encoding_of, open_text

    with open_text(path, encoding_of(path)) as file:
        lines = list(file)
    if format_suffix(path) in JSON_SUFFIXES:
        return _from_json(path, lines, wanted)
    prompts = [line.rstrip("\r\n") for line in lines if line.strip()]
    # Excel saves a table with tabs as .txt.
    if find_header(prompts[:1], wanted.names):
        return _from_table(path, wanted)
    return [{wanted.names[0]: prompt} for prompt in prompts]


def read_rows(path: Path, columns: Sequence[str], setting: str) -> list[dict[str, Any]]:
    """Returns a dict for each row, with all the file's columns. It must have one of `columns`, which `setting` names.

    A prompt is text or a list of messages. The other values are plain Python, and in a CSV file the text as written.
    """
    wanted = _Wanted(columns, setting)
    for module in ("pyarrow", "chardet"):
        need(module, "language", "a file of prompts")
    try:
        if format_suffix(path) in (*JSON_SUFFIXES, *_TEXT_SUFFIXES):
            return _from_text(path, wanted)
        if format_suffix(path) in TABLE_SUFFIXES:
            return _from_table(path, wanted)
    except DatasetError as error:
        raise SettingsError(str(error)) from None
    except OSError as error:
        raise SettingsError(f"cannot read {path}: {error}") from None
    except UnicodeError as error:
        raise SettingsError(f"cannot read {path}: {error}. Save the file as UTF-8.") from None
    raise SettingsError(f"cannot read prompts from {path}. Save them as .csv, .tsv, .parquet, .json, .jsonl or .txt.")
