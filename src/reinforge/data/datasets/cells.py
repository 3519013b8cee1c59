"""Reads the cells of a CSV or Parquet file in batches, as numbers, with errors that name the row at fault."""

import bisect
import csv
import io
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from itertools import islice, product
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from reinforge.core.errors import DatasetError
from reinforge.core.spaces import Array
from reinforge.data.datasets import notation
from reinforge.data.datasets.notation import is_text

_HEADER_WITHIN = 100
_DELIMITERS = ",;\t| "


def matching(patterns: Sequence[str], names: Sequence[str]) -> list[list[str]]:
    """Returns the names that each pattern matches. An exact name wins; otherwise case is ignored."""
    return [
        [it] if it in names else [name for name in names if fnmatchcase(name.lower(), it.lower())] for it in patterns
    ]


def _split(line: str, delimiter: str) -> list[str]:
    spaced = delimiter == " "
    cells = csv.reader([line.strip() if spaced else line], delimiter=delimiter, skipinitialspace=spaced)
    try:
        return [cell.strip() for cell in next(cells, [])]
    except csv.Error:
        # With the wrong separator, a long line becomes one cell that exceeds the csv module's size limit.
        return []


def _unmarked(names: list[str], landmarks: Sequence[str]) -> list[str]:
    """Removes the `# ` that np.savetxt puts before the first column name, unless a setting spells the name that way."""
    bare = [name.lstrip("# ") for name in names]
    return [
        new if new not in ("", old) and new not in names and not any(matching(landmarks, [old])) else old
        for old, new in zip(names, bare, strict=True)
    ]


class Cells:
    """A reader of one CSV or Parquet file.

    Rows are numbered as a spreadsheet shows them: from 1, counting any title lines and the header.
    """

    def __init__(self, path: Path, landmarks: Sequence[str], decimal: str | None) -> None:
        """Opens the file.

        A CSV file's header is the first line that has the most of the column names in `landmarks`.
        """
        self.path, self._decimal, self._grouping = path, decimal, decimal is not None
        self._header_row, self._delimiter, self._commented = 0, "", False
        with self._reading():
            if path.suffix.lower() in (".parquet", ".pq"):
                schema = pyarrow.parquet.read_schema(path)
                self.names = _unmarked(schema.names, landmarks)
                self._stored = dict(zip(self.names, schema.names, strict=True))
                kinds = zip(self.names, schema.types, strict=True)
                self.scalars = [name for name, kind in kinds if not (kind.num_fields or "binary" in str(kind))]
            else:
                with self._text() as file:
                    self._find_header(list(islice(file, _HEADER_WITHIN)), landmarks)
                self.scalars = self.names

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, csv.Error, pa.ArrowException) as error:
            advice = ". Save the file as UTF-8." if "UTF8" in str(error) else ""
            raise DatasetError(f"cannot read {self.path}: {error}{advice}") from None

    def _text(self) -> io.TextIOWrapper:
        # Arrow decompresses by the file's suffix.
        return io.TextIOWrapper(pa.input_stream(self.path), "utf-8-sig", "replace", newline="")

    def _find_header(self, lines: list[str], landmarks: Sequence[str]) -> None:
        # CSV sniffers go by the shape of the rows, and so mistake a title for the header. Column names are more
        # reliable.
        def reading(row: int, delimiter: str) -> list[str]:
            line = lines[row].removeprefix("#") if delimiter == " " else lines[row]
            return _unmarked(_split(line, delimiter), landmarks)

        def rank(way: tuple[int, str]) -> tuple[int, bool, bool]:
            names = reading(*way)
            found = sum(map(bool, matching(landmarks, names))) if len(names) > 1 else 0
            return found, way[1] != " ", not lines[way[0]].startswith("#")

        ways = list(product(range(len(lines)), _DELIMITERS))
        perfect = (it for it in ways if rank(it) == (len(landmarks), True, True))
        if not ways or not rank(best := next(perfect, None) or max(ways, key=rank))[0]:
            raise DatasetError(
                f"{self.path}: no line near the top has a column named {' or '.join(landmarks)}. It starts with "
                f"{''.join(lines[:1]).strip()[:80]!r}. Name the columns in `dataset`, and save the file as UTF-8."
            )
        row, self._delimiter = best
        self.names, self._header_row, self._commented = reading(*best), row + 1, lines[row].startswith("#")
        if self._commented:
            # np.savetxt writes the header as it is given, whatever separates the numbers.
            first = next((it for it in lines[row + 1 :] if it.strip() and not it.startswith("#")), "")
            fitting = (it for it in self._delimiter + _DELIMITERS if len(_split(first, it)) == len(self.names))
            self._delimiter = next(fitting, self._delimiter)

    def batches(self, names: Sequence[str], optional: Sequence[str] = ()) -> Iterator[tuple[Any, Array]]:
        """Yields batches of the named columns, without empty rows, together with each row's number.

        Columns in `optional` are read too, but nothing in them causes an error.
        """
        last, names, skipped = self._header_row, list(dict.fromkeys(names)), list[int]()
        optional = [it for it in optional if it not in names and self.names.count(it) == 1]
        with self._reading():
            for batch in self._read(names, optional, skipped):
                columns = {name: _trimmed(it) for name, it in zip(batch.schema.names, batch.columns, strict=True)}
                telling = columns.values() if self._delimiter else [columns[name] for name in names]
                filled = np.any([column.is_valid().to_numpy(zero_copy_only=False) for column in telling], 0)
                rows = np.setdiff1d(last + 1 + np.arange(len(filled) + len(skipped)), skipped)[: len(filled)]
                if filled.any():
                    wanted = {it: columns[it] for it in names} | {it: _decoded(columns[it]) for it in optional}
                    batch = pa.record_batch(wanted).filter(filled)
                    self._settle_notation([batch.column(name) for name in names])
                    yield batch, rows[filled]
                last = rows.max(initial=last)

    def _read(self, names: list[str], optional: list[str], skipped: list[int]) -> Iterator[Any]:
        if not self._delimiter:
            stored = [self._stored[name] for name in names + optional]
            for batch in pyarrow.parquet.ParquetFile(self.path).iter_batches(16_384, columns=stored):
                yield batch.select(stored).rename_columns(names + optional)
            return

        def skip_blank(row: Any) -> str:
            skipped.append(row.number)
            comment = self._commented and row.text.startswith("#")
            return "error" if row.text.strip(_DELIMITERS) and not comment else "skip"

        # Unused columns are read too, to tell an empty row from one whose wanted cells are empty. They are read as
        # bytes under made-up names, since they may have any encoding and any name.
        needed, named = set(names), {*names, *optional}
        types = {
            it if it in named else f"\n{at}": pa.string() if it in needed else pa.binary()
            for at, it in enumerate(self.names)
        }
        # Without threads, Arrow names the row that has the wrong number of cells.
        reading = pyarrow.csv.ReadOptions(use_threads=False, skip_rows=self._header_row, column_names=list(types))
        parsing = pyarrow.csv.ParseOptions(
            delimiter=self._delimiter, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=skip_blank
        )
        with self._source() as source:
            yield from pyarrow.csv.open_csv(source, reading, parsing, pyarrow.csv.ConvertOptions(column_types=types))

    @contextmanager
    def _source(self) -> Iterator[Path]:
        """Yields the file for Arrow to read.

        Arrow takes every space for a separator, so a file whose columns are aligned with spaces is first rewritten to a
        temporary copy.
        """
        if self._delimiter != " ":
            yield self.path
            return
        with tempfile.TemporaryDirectory() as folder, self._text() as lines:
            with (copy := Path(folder, "spaced.csv")).open("w", encoding="utf-8", newline="") as file:
                cells = csv.reader(map(str.strip, lines), delimiter=" ", skipinitialspace=True)
                csv.writer(file, delimiter=" ").writerows(cells)
            yield copy

    def _settle_notation(self, columns: list[Any]) -> None:
        if self._decimal is None:
            self._decimal = notation.decimal_mark(columns, semicolons=self._delimiter == ";")
            if self._decimal is None:
                problem = "its dots may be decimal marks, or group thousands. Set dataset.decimal"
                raise DatasetError(f"{self.path}: {problem}.")
            self._grouping = notation.groups_thousands(columns, self._decimal)

    def fail(self, row: int, problem: str) -> DatasetError:
        return DatasetError(f"{self.path}, row {row}: {problem}{'' if problem.endswith('?') else '.'}")

    def present(self, batch: Any, name: str, rows: Array) -> Any:
        if (column := batch.column(name)).null_count:
            raise self.fail(rows[pc.index(column.is_null(), True).as_py()], f"the cell in '{name}' is empty")
        return column

    def floats(self, column: Any, decimal: str | None = None) -> Array | None:
        """Returns the column as floats, or None unless every cell is a number or empty."""
        if not is_text(column):
            return notation.floats(column)
        decimal = decimal or self._decimal or "."
        # Most columns hold only plain numbers, and the first cell is a cheap test of that.
        if (
            decimal == "."
            and notation.floats(column[:1]) is not None
            and (values := notation.floats(column)) is not None
        ):
            return values
        if (values := notation.floats(notation.plain(column, decimal))) is not None:
            return values
        self._grouping = self._grouping or notation.groups_thousands([column], decimal)
        return notation.floats(notation.plain(notation.without_typography(column, decimal, self._grouping), decimal))

    def count_numbers(self, column: Any, decimal: str | None = None) -> int:
        """Returns how many cells come before the first one that is not a number."""
        return bisect.bisect(range(len(column)), False, key=lambda at: self.floats(column[: at + 1], decimal) is None)

    def numbers(self, batch: Any, name: str, rows: Array) -> Array:
        """Returns a column as numbers of shape [rows, values]. A column of lists gives several values in each row."""
        column, decimal = self.present(batch, name, rows), self._decimal
        if is_text(column) and re.match(notation.LIST, column[0].as_py()):
            # Programs print lists with decimal points, whatever mark the rest of the file uses.
            text, column, decimal = column, notation.as_lists(column), "."
            if column.null_count:
                at = pc.index(column.is_null(), True).as_py()
                raise self.fail(rows[at], f"'{name}' holds {text[at].as_py()!r:.80}, which is no list like [0.5, 1.5]")
        while pa.types.is_nested(column.type):
            if len(uneven := np.flatnonzero(np.diff(pc.list_value_length(column).to_numpy(zero_copy_only=False)))):
                raise self.fail(
                    rows[(uneven[0] + 1) * len(rows) // len(column)], f"the list in '{name}' has another length"
                )
            column = column.flatten()
            if not len(column) or column[0].as_py() == "":
                raise self.fail(rows[0], f"the list in '{name}' is empty")
        if (values := self.floats(column, decimal)) is None:
            at = self.count_numbers(column, decimal)
        elif (finite := np.abs(values) <= np.finfo(np.float32).max).all():
            return values.reshape(len(rows), -1)
        else:
            at = int(finite.argmin())
        cell, advice = column[at].as_py(), ""
        if cell == "...":
            advice = ". NumPy left values out when it printed the array. Write array.tolist() instead"
        elif re.fullmatch(r"\W?[\d.,]*[.,][\d.,]*", str(cell)):
            advice = f" with the decimal mark '{decimal}' (dataset.decimal)"
            advice += "" if self._grouping else ". If it groups thousands, give that setting"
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
        return _trimmed(column.cast(pa.string())) if pa.types.is_binary(column.type) else column
    except pa.ArrowInvalid:
        return pa.nulls(len(column), pa.string())
