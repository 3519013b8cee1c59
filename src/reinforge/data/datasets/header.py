"""Finds the header of a CSV file, and with it the separator, by the names of the columns that are wanted."""

import csv
from collections.abc import Sequence
from fnmatch import fnmatchcase
from itertools import product
from typing import NamedTuple

DELIMITERS = ",;\t| "
NO_DELIMITER = "\x1f"
"""Stands for the separator of a file with one column, whose cells may then hold any of the others."""


class Header(NamedTuple):
    """The line of a CSV file that names its columns, and how its cells are separated."""

    names: list[str]
    row: int
    """Its number, from 1."""
    delimiter: str
    is_spaced: bool
    """Whether spaces after a separator belong to it."""
    is_comment: bool
    """Whether it starts with `#`, as np.savetxt writes it."""


def matching(patterns: Sequence[str], names: Sequence[str]) -> list[list[str]]:
    """Returns the names that each pattern matches. An exact name wins; otherwise case is ignored."""
    matches = []
    for pattern in patterns:
        if pattern in names:
            matches.append([pattern])
        else:
            matches.append([name for name in names if fnmatchcase(name.lower(), pattern.lower())])
    return matches


def unmarked(names: list[str], landmarks: Sequence[str]) -> list[str]:
    """Removes the `# ` that np.savetxt puts before the first column name, unless a setting spells the name that way."""
    result = []
    for name in names:
        bare = name.lstrip("# ")
        if bare not in ("", name) and bare not in names and not any(matching(landmarks, [name])):
            result.append(bare)
        else:
            result.append(name)
    return result


def _split(line: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        line = line.strip()
    cells = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
    try:
        return [cell.strip() for cell in next(cells, [])]
    except csv.Error:
        # With the wrong separator, a long line becomes one cell that exceeds the csv module's size limit.
        return []


def find_header(lines: Sequence[str], landmarks: Sequence[str]) -> Header | None:
    """Returns the first line that has the most of the column names in `landmarks`, or None if none has any.

    CSV sniffers go by the shape of the rows, and so mistake a title for the header.
    """
    # A single name is found among the words of too many titles, but may be the file's only column.
    if len(landmarks) > 1:
        delimiters = DELIMITERS
    else:
        delimiters = DELIMITERS.replace(" ", "")

    def reading(row: int, delimiter: str) -> list[str]:
        if delimiter == " ":
            line = lines[row].removeprefix("#")
        else:
            line = lines[row]
        return unmarked(_split(line, delimiter), landmarks)

    def rank(way: tuple[int, str]) -> tuple[int, bool, bool]:
        row, delimiter = way
        names = reading(row, delimiter)
        if len(names) >= min(len(landmarks), 2):
            found = sum(map(bool, matching(landmarks, names)))
        else:
            found = 0
        return found, delimiter != " ", not lines[row].startswith("#")

    ways = list(product(range(len(lines)), delimiters))
    perfect = (way for way in ways if rank(way) == (len(landmarks), True, True))
    best = next(perfect, None) or max(ways, key=rank, default=None)
    if best is None or not rank(best)[0]:
        return None
    row, delimiter = best
    names = reading(row, delimiter)
    is_comment = lines[row].startswith("#")
    if len(names) == 1:
        delimiter = NO_DELIMITER
    elif is_comment:
        # np.savetxt writes the header as it is given, whatever separates the numbers.
        first = next((line for line in lines[row + 1 :] if line.strip() and not line.startswith("#")), "")
        fitting = (other for other in delimiter + delimiters if len(_split(first, other)) == len(names))
        delimiter = next(fitting, delimiter)
    return Header(names, row + 1, delimiter, delimiter == " " or f"{delimiter} " in lines[row], is_comment)
