"""The cells of a CSV or Parquet file, in batches, as numbers or with an error that names the row."""

import csv
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from reinforge.errors import DatasetError
from reinforge.spaces import Array

_HEADER_WITHIN = 100
_DELIMITERS = ",;\t|"
_WORDS = {"true": "1", "false": "0", "yes": "1", "no": "0"}
# A comma that cannot be grouping thousands.
_DECIMAL_COMMA = r"^[-+]?(0?,\d+|\d{4,},\d+|\d+,(\d{1,2}|\d{4,})|\d+,\d+[eE].*)$"


def matching(patterns: Sequence[str], names: Sequence[str]) -> list[list[str]]:
    """A name as it stands, or else a pattern in any case."""
    return [
        [it] if it in names else [name for name in names if fnmatchcase(name.lower(), it.lower())] for it in patterns
    ]


class Cells:
    """Rows are numbered as a spreadsheet shows them: from 1, with titles and the header counted."""

    def __init__(self, path: Path, landmarks: Sequence[str], decimal: str | None) -> None:
        """A CSV file's header is its first line that has the `landmarks` as columns."""
        self.path, self._decimal = path, decimal
        self._header_row, self._delimiter = 0, ""
        self._skipped: list[int] = []
        if path.suffix.lower() in (".parquet", ".pq"):
            self.names: list[str] = pyarrow.parquet.read_schema(path).names
            return
        with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            lines = [file.readline() for _ in range(_HEADER_WITHIN)]
        # A title may hold one landmark by chance. If no line has all, a line with one gives the better error.
        for enough, (self._header_row, line), self._delimiter in product((all, any), enumerate(lines, 1), _DELIMITERS):
            self.names = [name.strip() for name in next(csv.reader([line], delimiter=self._delimiter), [])]
            if len(self.names) > 1 and enough(matching(landmarks, self.names)):
                return
        raise DatasetError(
            f"{path}: no line near the top has a column named {' or '.join(landmarks)}. It starts with "
            f"{lines[0].strip()[:80]!r}. Name the columns in `dataset`, and save the file as UTF-8."
        )

    def batches(self, names: Sequence[str]) -> Iterator[tuple[Any, Array]]:
        """These columns, without the empty rows, and each row's number."""
        last = self._header_row
        for batch in self._read(list(dict.fromkeys(names))):
            batch = pa.RecordBatch.from_arrays([_trimmed(column) for column in batch.columns], batch.schema.names)
            filled = np.any([column.is_valid().to_numpy(zero_copy_only=False) for column in batch.columns], 0)
            rows = np.setdiff1d(last + 1 + np.arange(len(filled) + len(self._skipped)), self._skipped)[: len(filled)]
            if filled.any():
                yield batch.select(list(dict.fromkeys(names))).filter(filled), rows[filled]
            last = rows.max(initial=last)

    def _read(self, names: list[str]) -> Any:
        if not self._delimiter:
            return pyarrow.parquet.ParquetFile(self.path).iter_batches(16_384, columns=names)
        # The other columns tell an empty row from one with empty cells. They may be in any encoding, and have any name.
        types = {
            it if it in names else f"\n{at}": pa.string() if it in names else pa.binary()
            for at, it in enumerate(self.names)
        }
        # Without threads, Arrow names the row that has the wrong number of cells.
        reading = pyarrow.csv.ReadOptions(use_threads=False, skip_rows=self._header_row, column_names=list(types))
        parsing = pyarrow.csv.ParseOptions(
            delimiter=self._delimiter,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=self._skip_blank,
        )
        return pyarrow.csv.open_csv(self.path, reading, parsing, pyarrow.csv.ConvertOptions(column_types=types))

    def _skip_blank(self, row: Any) -> str:
        self._skipped.append(row.number)
        return "error" if row.text.strip(_DELIMITERS + " ") else "skip"

    def fail(self, row: int, problem: str) -> DatasetError:
        return DatasetError(f"{self.path}, row {row}: {problem}.")

    def present(self, batch: Any, name: str, rows: Array) -> Any:
        if (column := batch.column(name)).null_count:
            raise self.fail(rows[pc.index(column.is_null(), True).as_py()], f"the cell in '{name}' is empty")
        return column

    def numbers(self, batch: Any, names: Sequence[str], rows: Array) -> Array:
        """[rows, values]. A Parquet column of lists gives several values."""
        self._decimal = self._decimal or self._decimal_mark(batch)
        return np.concatenate([self._numbers(self.present(batch, name, rows), name, rows) for name in names], 1)

    def _decimal_mark(self, batch: Any) -> str:
        def count(pattern: str) -> int:
            return sum(
                pc.sum(pc.match_substring_regex(it, pattern)).as_py() or 0 for it in batch.columns if _is_text(it)
            )

        if count(_DECIMAL_COMMA):
            return ","
        if self._delimiter == ";" and 0 < count(r"\.") == count(r"^[-+]?[1-9]\d{0,2}\.\d{3}$"):
            raise DatasetError(f"{self.path}: its dots may be decimal marks, or group thousands. Set dataset.decimal.")
        return "."

    def _numbers(self, column: Any, name: str, rows: Array) -> Array:
        while pa.types.is_nested(column.type):
            if len(uneven := np.flatnonzero(np.diff(pc.list_value_length(column).to_numpy(zero_copy_only=False)))):
                raise self.fail(
                    rows[(uneven[0] + 1) * len(rows) // len(column)], f"the list in '{name}' has another length"
                )
            column = column.flatten()
        text = self._plain(column) if _is_text(column) else column
        try:
            values = pc.cast(text, pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        except pa.ArrowException:
            values = np.array([_or_nan(cell) for cell in text])
        if not (finite := np.abs(values) <= np.finfo(np.float32).max).all():
            cell = column[int(finite.argmin())].as_py()
            advice = f" with the decimal mark '{self._decimal}' (dataset.decimal)" if set(str(cell)) & set(".,") else ""
            problem = f"'{name}' holds {cell!r}, which is not a finite number{advice}"
            raise self.fail(rows[finite.argmin() * len(rows) // len(values)], problem)
        return np.asarray(values.reshape(len(rows), -1))

    def _plain(self, column: Any) -> Any:
        """Numbers as Arrow reads them. A mark of the other kind stays, to be refused."""
        if self._decimal == ",":
            column = pc.replace_substring(pc.replace_substring(column, ".", "?"), ",", ".")
        words = pc.index_in(pc.utf8_lower(column), pa.array(list(_WORDS)))
        return pc.coalesce(pa.array(list(_WORDS.values())).take(words), pc.cast(column, pa.string()))


def _is_text(column: Any) -> bool:
    return bool(pa.types.is_string(column.type) or pa.types.is_large_string(column.type))


def _trimmed(column: Any) -> Any:
    if pa.types.is_binary(column.type):
        return pc.if_else(pc.match_substring_regex(column, r"^\s*$"), None, column)
    if not _is_text(column):
        return column
    column = pc.utf8_trim_whitespace(column)
    return pc.if_else(pc.equal(column, ""), None, column)


def _or_nan(cell: Any) -> float:
    try:
        return float(cell.cast(pa.float64()).as_py())
    except (pa.ArrowException, TypeError):
        return np.nan
