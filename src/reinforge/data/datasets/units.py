"""Finds and removes the unit that all numbers of a column are written with, as in `84%`, `$5` or `21 kg`."""

from typing import Any

import pyarrow.compute as pc

from reinforge.data.datasets.notation import is_text

_SIGN = r"[-+\x{2212}\x{2013}]?"
_NUMBER = rf"{_SIGN}[.,]?\d(?:[\d.,'\x{{2019}}]|\p{{Zs}}\d)*"
# Letters count only after a space, since `7A` is a label.
_AFTER = r"\p{Zs}*(?:%|\p{Sc}|\x{b0}[CF]?)|\p{Zs}\pL[\pL/\x{b2}\x{b3}]*|"
_AMOUNT = rf"^(?P<sign>{_SIGN})(?P<before>\p{{Sc}}?)\p{{Zs}}*(?P<number>{_NUMBER})(?P<after>{_AFTER})$"


def split(column: Any) -> tuple[Any, Any]:
    """Returns each cell's number as text, and its unit. Both are null for a cell that is no amount."""
    parts = pc.extract_regex(column.cast("string"), _AMOUNT)

    def joined(*names: str) -> Any:
        return pc.binary_join_element_wise(*(pc.struct_field(parts, name) for name in names), "")

    return joined("sign", "number"), pc.utf8_trim_whitespace(joined("before", "after"))


def unit_of(column: Any) -> str:
    """Returns the unit of the first cell, which is empty if it has none."""
    if is_text(column):
        first = column[:1].to_pylist()
    else:
        first = []
    # This is a cheap test, for tables with thousands of columns.
    if not first or first[0] is None or not first[0].strip("0123456789.,+-e"):
        return ""
    return str(split(column[:1])[1][0].as_py() or "")


def bare(column: Any) -> Any:
    """Returns the column without its unit, if its first cell has one."""
    if unit_of(column):
        return split(column)[0]
    return column
