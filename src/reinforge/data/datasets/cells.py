"""Reads the cells of a CSV or Parquet file in batches, as numbers, with errors that name the row at fault."""

import bisect
import csv
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from reinforge.core.errors import DatasetError
from reinforge.data.datasets import frames, notation, units
from reinforge.data.datasets.header import DELIMITERS, Header, find_header, unmarked
from reinforge.data.datasets.notation import is_text
from reinforge.data.datasets.text_files import encoding_of, open_text
from reinforge.spaces.leaves import Array

_HEADER_WITHIN = 100
_PARQUET_SUFFIXES = (".parquet", ".pq")


class Cells:
    """A reader of one CSV or Parquet file.

    Rows are numbered as a spreadsheet shows them: from 1, counting any title lines and the header.
    """

    def __init__(self, path: Path, landmarks: Sequence[str], decimal: str | None = None) -> None:
        """Opens the file. A CSV file's header is the first line that has the most of the names in `landmarks`."""
        self.path = path
        self._decimal = decimal
        self._grouping = decimal is not None
        with self._reading():
            if path.suffix.lower() in _PARQUET_SUFFIXES:
                schema = pyarrow.parquet.read_schema(frames.opened(path))
                self._header = Header(unmarked(schema.names, landmarks), 0, "", False, False)
                self._stored = dict(zip(self._header.names, schema.names, strict=True))
                kinds = zip(self._header.names, schema.types, strict=True)
                self.scalars = [name for name, kind in kinds if not (kind.num_fields or "binary" in str(kind))]
            else:
                self._encoding = encoding_of(path)
                self._header = self._find_header(landmarks)
                self.scalars = self._header.names
        self.names = self._header.names

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, UnicodeError, csv.Error, pa.ArrowException) as error:
            problem = f"cannot read {self.path}: {error}"
            if isinstance(error, UnicodeError) or "UTF8" in str(error):
                problem += ". Save the file as UTF-8."
            raise DatasetError(problem) from None

    def _find_header(self, landmarks: Sequence[str]) -> Header:
        with open_text(self.path, self._encoding, "replace") as file:
            lines = list(islice(file, _HEADER_WITHIN))
        header = find_header(lines, landmarks)
        if header is None:
            if lines:
                start = f"It starts with {lines[0].strip()[:80]!r}"
            else:
                start = "It is empty"
            raise DatasetError(
                f"{self.path}: no line near the top has a column named {' or '.join(landmarks)}. {start}. "
                "The settings dataset.observation, dataset.action and dataset.reward name the columns."
            )
        return header

    def records(self) -> Iterator[tuple[int, list[Any]]]:
        """Yields the number and the cells of each row that is not empty. Text stays as it is written."""
        header = self._header
        with self._reading():
            if not header.delimiter:
                table = pyarrow.parquet.read_table(frames.opened(self.path))
                columns = [column.to_pylist() for column in table.columns]
                for number, cells in enumerate(map(list, zip(*columns, strict=True)), 1):
                    if any(cell is not None for cell in cells):
                        yield number, cells
                return
            with open_text(self.path, self._encoding) as file:
                # Arrow would drop the quotes of `"Hello" in French`, and let an open one swallow the rows below it.
                lines = islice(file, header.row, None)
                rows = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=header.is_spaced, strict=True)
                number = header.row
                try:
                    for number, cells in enumerate(rows, header.row + 1):
                        if not "".join(cells).strip():
                            continue
                        if len(cells) != len(self.names):
                            problem = f"it has {len(cells)} cells, but the header has {len(self.names)}"
                            raise self.fail(number, f"{problem}. Put text that holds {header.delimiter!r} in quotes")
                        yield number, cells
                except csv.Error as error:
                    advice = "Put a cell that holds quotes in quotes itself, and double those within it"
                    raise self.fail(number + 1, f"{error}. {advice}") from None

    def batches(self, names: Sequence[str], optional: Sequence[str] = ()) -> Iterator[tuple[Any, Array]]:
        """Yields batches of the named columns, without empty rows, together with each row's number.

        Columns in `optional` are read too, but nothing in them causes an error.
        """
        last = self._header.row
        names = list(dict.fromkeys(names))
        skipped: list[int] = []
        optional = [name for name in optional if name not in names and self.names.count(name) == 1]
        with self._reading():
            for batch in self._read(names, optional, skipped):
                columns = {
                    name: _trimmed(column) for name, column in zip(batch.schema.names, batch.columns, strict=True)
                }
                if self._header.delimiter:
                    telling = list(columns.values())
                else:
                    telling = [columns[name] for name in names]
                filled = np.any([column.is_valid().to_numpy(zero_copy_only=False) for column in telling], 0)
                rows = np.setdiff1d(last + 1 + np.arange(len(filled) + len(skipped)), skipped)[: len(filled)]
                if filled.any():
                    wanted = {name: columns[name] for name in names}
                    wanted |= {name: _decoded(columns[name]) for name in optional}
                    batch = pa.record_batch(wanted).filter(filled)
                    self._settle_notation([batch.column(name) for name in names])
                    yield batch, rows[filled]
                last = rows.max(initial=last)

    def _read(self, names: list[str], optional: list[str], skipped: list[int]) -> Iterator[Any]:
        if not self._header.delimiter:
            stored = [self._stored[name] for name in names + optional]
            file = pyarrow.parquet.ParquetFile(frames.opened(self.path))
            for batch in file.iter_batches(16_384, columns=stored):
                yield batch.select(stored).rename_columns(names + optional)
            return

        def skip_blank(row: Any) -> str:
            skipped.append(row.number)
            comment = self._header.is_comment and row.text.startswith("#")
            if row.text.strip(DELIMITERS) and not comment:
                return "error"
            return "skip"

        # Unused columns are read too, to tell an empty row from one whose wanted cells are empty. They are read as
        # bytes under made-up names, since they may have any encoding and any name.
        needed = set(names)
        wanted = set(optional)
        types = {}
        for at, name in enumerate(self.names):
            if name in needed:
                if "\N{REPLACEMENT CHARACTER}" in name:
                    raise UnicodeError(f"the name '{name}' is in an unclear encoding")
                types[name] = pa.string()
            elif name in wanted:
                types[name] = pa.binary()
            else:
                types[f"\n{at}"] = pa.binary()
        parsing = pyarrow.csv.ParseOptions(
            delimiter=self._header.delimiter,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=skip_blank,
        )
        with self._source() as (source, encoding):
            # Without threads, Arrow names the row that has the wrong number of cells.
            reading = pyarrow.csv.ReadOptions(
                use_threads=False, skip_rows=self._header.row, column_names=list(types), encoding=encoding
            )
            yield from pyarrow.csv.open_csv(source, reading, parsing, pyarrow.csv.ConvertOptions(column_types=types))

    @contextmanager
    def _source(self) -> Iterator[tuple[Path, str]]:
        """Yields the file for Arrow to read, and its encoding.

        Arrow cannot skip the spaces after a separator, so a file that has them is first rewritten to a temporary copy.
        """
        if not self._header.is_spaced:
            yield self.path, self._encoding
            return
        delimiter = self._header.delimiter
        with tempfile.TemporaryDirectory() as folder, open_text(self.path, self._encoding, "surrogateescape") as lines:
            copy = Path(folder, "spaced.csv")
            with copy.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file:
                file.writelines("\n" for _ in islice(lines, self._header.row))
                cells = csv.reader((line.strip(" \r\n") for line in lines), delimiter=delimiter, skipinitialspace=True)
                csv.writer(file, delimiter=delimiter).writerows(cells)
            yield copy, "utf-8"

    def _settle_notation(self, columns: list[Any]) -> None:
        if self._decimal is None:
            columns = [units.bare(column) for column in columns]
            self._decimal = notation.decimal_mark(columns, semicolons=self._header.delimiter == ";")
            if self._decimal is None:
                problem = "its dots may be decimal marks, or group thousands. Set dataset.decimal"
                raise DatasetError(f"{self.path}: {problem}.")
            self._grouping = notation.groups_thousands(columns, self._decimal)

    def fail(self, row: int, problem: str) -> DatasetError:
        """Returns the error for a problem in this row, for the caller to raise."""
        if not problem.endswith("?"):
            problem += "."
        return DatasetError(f"{self.path}, row {row}: {problem}")

    def present(self, batch: Any, name: str, rows: Array) -> Any:
        """Returns a batch's column, and raises if it has an empty cell. `rows` has the number of each row."""
        column = batch.column(name)
        if column.null_count:
            raise self.fail(rows[pc.index(column.is_null(), True).as_py()], f"the cell in '{name}' is empty")
        return column

    def words(self, batch: Any, name: str, rows: Array) -> Any:
        """Returns a batch's column of labels as text."""
        column = self.present(batch, name, rows)
        try:
            return notation.as_words(column)
        except pa.ArrowException:
            problem = f"'{name}' holds values such as {column[0].as_py()!r:.80}, which are neither text nor numbers"
            raise self.fail(rows[0], f"{problem}. Store the column as text") from None

    def floats(self, column: Any, decimal: str | None = None) -> Array | None:
        """Returns the column as floats, or None unless every cell is a number or empty."""
        if not is_text(column):
            return notation.floats(column)
        decimal = decimal or self._decimal or "."
        # Most columns hold only plain numbers, and the first cell is a cheap test of that.
        if decimal == "." and notation.floats(column[:1]) is not None:
            values = notation.floats(column)
            if values is not None:
                return values
        values = notation.floats(notation.plain(column, decimal))
        if values is not None:
            return values
        self._grouping = self._grouping or notation.groups_thousands([column], decimal)
        return notation.floats(notation.plain(notation.without_typography(column, decimal, self._grouping), decimal))

    def count_numbers(self, column: Any, decimal: str | None = None) -> int:
        """Returns how many cells come before the first one that is not a number."""
        return bisect.bisect(range(len(column)), False, key=lambda at: self.floats(column[: at + 1], decimal) is None)

    def _without_unit(self, column: Any, name: str, rows: Array, unit: str, may_be_labels: bool) -> Any:
        numbers, found = units.split(column)
        at = pc.index(pc.equal(found, unit).fill_null(False), False).as_py()
        if at >= 0:
            problem = f"'{name}' holds {column[at].as_py()!r}, but its other numbers are in '{unit}'"
            advice = "Write all of them with the same unit"
            if may_be_labels:
                advice += ", or list it in dataset.categories if they are labels"
            raise self.fail(rows[at], f"{problem}. {advice}")
        return numbers

    def numbers(self, batch: Any, name: str, rows: Array, may_be_labels: bool = False, unit: str = "") -> Array:
        """Returns a column as numbers of shape [rows, values]. A column of lists gives several values in each row."""
        column = self.present(batch, name, rows)
        decimal = self._decimal
        if unit:
            column = self._without_unit(column, name, rows, unit, may_be_labels)
        if is_text(column) and re.match(notation.LIST, column[0].as_py()):
            # Programs print lists with decimal points, whatever mark the rest of the file uses.
            text = column
            column = notation.as_lists(column)
            decimal = "."
            if column.null_count:
                at = pc.index(column.is_null(), True).as_py()
                raise self.fail(rows[at], f"'{name}' holds {text[at].as_py()!r:.80}, which is no list like [0.5, 1.5]")
        while pa.types.is_nested(column.type):
            if pa.types.is_struct(column.type) or pa.types.is_map(column.type):
                raise self.fail(rows[0], f"'{name}' holds dicts. Give each of their keys a column of its own")
            uneven = np.flatnonzero(np.diff(pc.list_value_length(column).to_numpy(zero_copy_only=False)))
            if len(uneven):
                raise self.fail(
                    rows[(uneven[0] + 1) * len(rows) // len(column)], f"the list in '{name}' has another length"
                )
            column = column.flatten()
            if not len(column) or column[0].as_py() == "":
                raise self.fail(rows[0], f"the list in '{name}' is empty")
        values = self.floats(column, decimal)
        if values is None:
            at = self.count_numbers(column, decimal)
        else:
            finite = np.abs(values) <= np.finfo(np.float32).max
            if finite.all():
                return values.reshape(len(rows), -1)
            at = int(finite.argmin())
        cell = column[at].as_py()
        other = units.unit_of(column[at:])
        advice = ""
        if cell == "...":
            advice = ". NumPy left values out when it printed the array. Write array.tolist() instead"
        elif other:
            advice = f". It has the unit '{other}', which the column's other numbers lack. Write all of them alike"
        elif re.fullmatch(r"\W?[\d.,]*[.,][\d.,]*", str(cell)):
            advice = f" with the decimal mark '{decimal}' (dataset.decimal)"
            if not self._grouping:
                advice += ". If it groups thousands, give that setting"
        elif may_be_labels and re.match(r"[0-9]", str(cell)):
            advice = ". If the column holds labels, list it in dataset.categories"
            advice += ". If it holds amounts, write the numbers alone"
        problem = f"'{name}' holds {cell!r}, which is not a finite number{advice}"
        raise self.fail(rows[at * len(rows) // len(column)], problem)


def _trimmed(column: Any) -> Any:
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if pa.types.is_binary(column.type):
        return pc.if_else(pc.match_substring_regex(column, r"^\s*$"), None, column)
    if not is_text(column):
        return column
    column = pc.utf8_trim_whitespace(column)
    return pc.if_else(pc.equal(column, ""), None, column)


def _decoded(column: Any) -> Any:
    try:
        if pa.types.is_binary(column.type):
            return _trimmed(column.cast(pa.string()))
        return column
    except pa.ArrowInvalid:
        return pa.nulls(len(column), pa.string())
