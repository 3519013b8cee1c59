"""Converts a column of numbers, dates or times of day into values that can be sorted."""

import re
from datetime import UTC, datetime, timedelta, timezone
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from dateutil import parser

from reinforge.data.datasets.cells import Cells
from reinforge.data.datasets.notation import is_text
from reinforge.spaces.leaves import Array

DAY = 86_400
_HOUR = 3600
_START = datetime(1970, 1, 1, tzinfo=UTC)
_IN_DIGITS = re.compile(r"(\d\d?)([./-])(\d\d?)\2(\d{4}|\d\d)(?:[ ,T]+(\d\d?:.*))?")
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
# dateutil finds a date in almost anything, so it is given only text that is unambiguous.
_PLAIN = re.compile(rf"\d{{4}}[./-]\d\d?\b|\d\d?:\d\d|.*{_MONTH}.*\d{{4}}|\d\d?-{_MONTH}-\d\d\b", re.IGNORECASE)
_TIME_WORDS = {"t", "time", "timestamp", "timestep", "date", "datetime", "step", "tick", "frame", "period"}
_TIME_WORDS |= {"second", "minute", "hour", "day", "week", "month", "year"}
# A column with one of these names is the time of its row, and never starts anew within an episode.
_CERTAIN_NAMES = {"timestamp", "timestep", "date", "datetime", "step", "tick"}
_COUNTDOWN_WORDS = {"left", "remaining", "to", "until"}


def _zone(name: str | None, offset: int | None) -> timezone:
    if name and offset is None:
        raise ValueError(f"the time zone {name} has no certain offset")
    return timezone(timedelta(seconds=offset or 0))


@lru_cache(1 << 17)
def _seconds(text: str) -> float:
    try:
        moment: datetime = parser.parse(text, default=_START.replace(tzinfo=None), tzinfos=_zone)
    except (ValueError, OverflowError):
        return np.nan
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


@lru_cache(1 << 17)
def _midnight(year: str, month: str, day: str) -> float:
    # dateutil would swap a day and a month that do not fit, and choose the century by today's date.
    layout = "%Y %m %d" if len(year) == 4 else "%y %m %d"
    try:
        return datetime.strptime(f"{year:0>2} {int(month)} {int(day)}", layout).replace(tzinfo=UTC).timestamp()
    except ValueError:
        return np.nan


def _read(text: str | None) -> list[float]:
    """Returns a cell's time in seconds with the day, the month or the year first, or NaN where it has none."""
    if not text:
        return [np.nan] * 3
    found = _IN_DIGITS.fullmatch(text)
    if not found:
        seconds = _seconds(text) if _PLAIN.match(text) else np.nan
        return [seconds] * 3
    first, mark, second, last, clock = found.groups()
    day_first = _midnight(last, second, first)
    month_first = year_first = np.nan
    # Dates that are written with dots have the day first in every country.
    if mark != ".":
        month_first = _midnight(last, first, second)
        if len(last) == 2:
            year_first = _midnight(first, second, last)
    seconds = _seconds(clock) if clock else 0
    return [day_first + seconds, month_first + seconds, year_first + seconds]


def _from_arrow(column: Any) -> Array | None:
    """Converts Arrow's time types and ISO 8601 text to seconds. Arrow reads these much faster than Python."""
    for kind in (pa.timestamp("ns"), pa.timestamp("ns", "UTC"), pa.duration("ns"), pa.time64("ns")):
        try:
            return np.asarray(column.cast(kind).cast(pa.int64()).to_numpy(zero_copy_only=False) / 1e9)
        except pa.ArrowException:
            continue
    return None


def readings(cells: Cells, column: Any) -> Array:
    """Returns each cell's time under three readings: day first, month first and year first.

    The shape is [rows, 3], with NaN where a cell cannot be read that way.
    """
    if pa.types.is_temporal(column.type):
        values = None
    else:
        values = cells.floats(column)
    if values is None:
        values = _from_arrow(column)
    if values is None:
        if not is_text(column):
            return np.full((len(column), 3), np.nan)
        if cells.floats(column[:1]) is None:
            distinct = column.dictionary_encode(null_encoding="encode")
            found = np.array([_read(text) for text in distinct.dictionary.to_pylist()])
            return np.asarray(found[distinct.indices.to_numpy()])
        # The column starts with numbers, so the first cell that is not a number is the one to report.
        good = cells.count_numbers(column)
        values = np.append(np.asarray(cells.floats(column[:good])), np.full(len(column) - good, np.nan))
    return np.stack([np.where(np.isfinite(values), values, np.nan)] * 3, 1)


class Clock(NamedTuple):
    """A column that holds the time of each row, or seems to."""

    name: str
    is_date: bool
    is_time_of_day: bool
    is_certain: bool
    unit: int
    """The seconds in each unit of a time of day."""


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)]


def clock_of(cells: Cells, name: str, column: Any) -> Clock:
    """Describes a column by its name and its first cells."""
    words = _words(name)
    if pa.types.is_temporal(column.type):
        numbers = None
    else:
        numbers = cells.floats(column)
    if numbers is not None:
        is_hour = "hour" in words and bool(((numbers >= 0) & (numbers < 24)).all())
        return Clock(name, False, is_hour, "".join(words) in _CERTAIN_NAMES, _HOUR if is_hour else 1)
    first = readings(cells, column[:1])
    is_time = cells.floats(column[:1]) is None or pa.types.is_temporal(column.type)
    is_time = is_time and bool(np.isfinite(first).any()) and not pa.types.is_duration(column.type)
    is_time_of_day = is_time and bool(pa.types.is_time(column.type) or re.match(r"\d\d?:", str(column[0])))
    certain_names = _CERTAIN_NAMES | {"time", "day"} if is_time else _CERTAIN_NAMES
    is_certain = not is_time_of_day and "".join(words) in certain_names
    return Clock(name, is_time and not is_time_of_day, is_time_of_day, is_certain, 1)


def looks_like_time(name: str, column: Any) -> bool:
    """Returns whether a column seems to be a time, by its name or by a date in its first cell.

    A countdown does not count, since it is meant to fall.
    """
    words = set(_words(name))
    if words & _COUNTDOWN_WORDS:
        return False
    if pa.types.is_temporal(column.type) or {word.removesuffix("s") for word in words} & _TIME_WORDS:
        return True
    if not is_text(column):
        return False
    first = column[0].as_py()
    return bool(first and not re.fullmatch(r"\d+\.\d+", first) and np.isfinite(_read(first)).any())
