"""Parses the numbers, lists and words in a table's text, in their various notations."""

import difflib
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reinforge.spaces.columns import TRUTH_VALUES
from reinforge.spaces.leaves import Array

_MISSING = {"na", "n/a", "nan", "null", "inf", "infinity"}
_SIGN = "[-+\u2212\u2013]?"
# A comma that cannot be grouping thousands.
_DECIMAL_COMMA = rf"^{_SIGN}(0?,\d+|\d{{4,}},\d+|\d+,(\d{{1,2}}|\d{{4,}})|\d+,\d+[eE].*|\d+([^\d,]\d{{3}})+,\d+)$"
_ONLY_GROUPING = "\u00a0\u202f\u2009'\u2019"
NUMBER = rf"^{_SIGN}(\d+[.,]?\d*|[.,]\d+)([eE]{_SIGN}\d+)?$"
# A list as Python, JSON, NumPy or PyTorch prints it. `(5)` is not a list, since accountants mean -5 by it.
LIST = r"(?s)^(\[.*\]|\(.*,.*\)|(array|tensor|np\.\w+)\(.*\))$"
_HASH = r"^(0x)?[0-9a-fA-F]{6,}(-[0-9a-fA-F]+)*$"
_AMOUNT = r"[\s$]-?\d+[.,]\d+$"
_AROUND_VALUES = r"(dtype|device|grad_fn)=[^,)]*|(array|tensor|np\.\w+)\(|[\[\](),]"


def is_text(column: Any) -> bool:
    return bool(pa.types.is_string(column.type) or pa.types.is_large_string(column.type))


def count(columns: Sequence[Any], pattern: str) -> int:
    """Returns how many cells of the text columns match a regular expression."""
    # The columns are joined because Arrow compiles the pattern in each call, and there may be thousands of them.
    texts = [column.cast(pa.large_string()) for column in columns if is_text(column)]
    if texts:
        return int(pc.sum(pc.match_substring_regex(pa.concat_arrays(texts), pattern)).as_py() or 0)
    return 0


def decimal_mark(columns: Sequence[Any], semicolons: bool) -> str | None:
    """Returns the decimal mark that the columns use, or None if it is ambiguous."""
    if count(columns, _DECIMAL_COMMA):
        return ","
    if semicolons:
        dotted = count(columns, rf"^{_SIGN}\d*\.\d*([eE].*)?$")
        if dotted and dotted == count(columns, rf"^{_SIGN}[1-9]\d{{0,2}}\.\d{{3}}$"):
            return None
    return "."


def _grouped(decimal: str, surely: bool) -> str:
    """Returns a pattern for numbers with grouped thousands. `surely` excludes `1,250`, which may be a decimal."""
    other = "," if decimal == "." else "."
    fraction = rf"[{decimal}]\d+"
    groups = rf"([{other} {_ONLY_GROUPING}]\d{{3}})+"
    if surely:
        rest = rf"{groups}{fraction}|([{other}]\d{{3}}){{2,}}|([{_ONLY_GROUPING}]\d{{3}})+"
    else:
        rest = f"{groups}({fraction})?"
    return rf"^{_SIGN}[1-9]\d{{0,2}}({rest})$"


def groups_thousands(columns: Sequence[Any], decimal: str) -> bool:
    """Returns whether any cell surely has a separator of thousands."""
    return count(columns, _grouped(decimal, surely=True)) > 0


def plain(column: Any, decimal: str) -> Any:
    """Rewrites numbers and truth values as Arrow reads them. A mark other than `decimal` makes the cell unreadable."""
    if decimal == ",":
        column = pc.replace_substring(pc.replace_substring(column, ".", "?"), ",", ".")
    words = pc.index_in(pc.utf8_lower(column), pa.array(list(TRUTH_VALUES)))
    return pc.coalesce(pa.array(list(TRUTH_VALUES.values())).take(words), pc.cast(column, pa.string()))


def without_typography(column: Any, decimal: str, grouping: bool) -> Any:
    """Replaces typographic minus signs, and removes thousands separators if the file is known to have them."""
    if grouping:
        other = "," if decimal == "." else "."
        bare = pc.replace_substring_regex(column, f"[{other} {_ONLY_GROUPING}]", "")
        column = pc.if_else(pc.match_substring_regex(column, _grouped(decimal, surely=False)), bare, column)
    return pc.replace_substring_regex(column, "[\u2212\u2013]", "-")


def as_lists(column: Any) -> Any:
    """Splits each cell into a list of strings.

    A cell becomes null if it is not a list, or if its commas may be decimal marks, as in `[0,5 1,5]`.
    """
    spaced_with_commas = pc.and_(
        pc.match_substring_regex(column, r"\d,\d"), pc.match_substring_regex(column, r"\d\s+[-+\d]")
    )
    good = pc.and_not(pc.match_substring_regex(column, LIST), spaced_with_commas)
    # Dropping the commas would hide a missing value.
    good = pc.and_not(good, pc.match_substring_regex(column, r"[\[(,]\s*,"))
    values = pc.utf8_trim_whitespace(pc.replace_substring_regex(column, _AROUND_VALUES, " "))
    return pc.utf8_split_whitespace(pc.if_else(good, values, None))


def as_words(column: Any) -> Any:
    """Returns the cells as text. A label that is a whole number is the same with and without its `.0`."""
    return pc.replace_substring_regex(column.cast(pa.string()), r"^(-?\d+)\.0+$", r"\1")


def floats(column: Any) -> Array | None:
    """Returns the column as float64, with NaN for an empty cell, or None if Arrow cannot cast it."""
    try:
        return np.asarray(pc.cast(column, pa.float64(), safe=False).to_numpy(zero_copy_only=False))
    except pa.ArrowException:
        return None


def holds_hashes(column: Any) -> bool:
    """Returns whether all cells are hexadecimal labels, of which a few may look like numbers by chance."""
    if not is_text(column):
        return False
    distinct = column.drop_null().unique()
    return 0 < len(distinct) == count([distinct], _HASH) and 2 * count([distinct], NUMBER) <= len(distinct)


def holds_words(column: Any) -> bool:
    """Returns whether a column holds categories: most of its cells start with a letter, or all are hashes.

    Missing values, misspelled truth values and amounts with a unit do not count.
    """
    if not is_text(column) or floats(column) is not None:
        return False
    if holds_hashes(column):
        return True
    column = column.drop_null()
    lettered = column.filter(pc.match_substring_regex(column, r"^\pL"))
    counts = {entry["values"]: entry["counts"] for entry in pc.value_counts(pc.utf8_lower(lettered)).to_pylist()}
    booleans = counts.keys() & TRUTH_VALUES.keys()
    words = [
        word
        for word in counts.keys() - _MISSING
        if not re.match(LIST, word)
        and not re.search(_AMOUNT, word)
        and not (booleans and difflib.get_close_matches(word, TRUTH_VALUES))
    ]
    return bool(sum(counts[word] for word in words) > len(column) - len(lettered))
