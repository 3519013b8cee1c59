"""Puts the rows of a table's episodes in the order of time, or refuses an order that the table itself contradicts."""

from collections.abc import Callable, Mapping
from logging import DEBUG

import numpy as np

from reinforge.core.errors import DatasetError
from reinforge.data.datasets.disk import Tell
from reinforge.data.datasets.times import DAY, Clock
from reinforge.spaces.leaves import Array

Where = Callable[[int], str]

_KEEP_ORDER = "If the rows are in order as they stand, set dataset.time=false."
_TELL_APART = (
    "If the rows come from different sources, add the column that tells them apart to dataset.episode, "
    "as in [week, shop]."
)
_YEAR_FIRST = "Write the dates with the year first, as in 2024-01-31."


def possible_readings(times: Array, name: str, where: Where) -> list[Array]:
    """Returns those of the [rows, readings] that fit every row."""
    possible = [reading for reading in times.T if not np.isnan(reading).any()]
    if not possible:
        row = int(np.isnan(times).argmax(0).max())
        problem = f"'{name}' has day and month in another order than rows above it"
        raise DatasetError(f"{where(row)}: {problem}. {_YEAR_FIRST}")
    return possible


def _changes(times: Array, groups: Array) -> tuple[Array, Array]:
    """Returns the rows that follow another of their group in the file, and how their time differs from that one's."""
    order = np.argsort(groups, kind="stable")
    together = np.diff(groups[order]) == 0
    return order[1:][together], np.diff(times[order])[together]


def past_midnight(times: Array, groups: Array, name: str, where: Where) -> Array:
    """Returns values to sort times of day by. They may pass midnight if all rows run in one direction."""
    rows, changes = _changes(times, groups)
    places = np.arange(len(times), dtype=np.float64)
    if (changes % DAY <= DAY / 2).all() or (changes >= 0).all():
        return places
    if (changes % DAY > DAY / 2).all():
        return -places
    earliest = np.full(groups.max() + 1, np.inf)
    np.minimum.at(earliest, groups, times)
    falls = changes < 0
    # Shuffled rows also take small steps backwards, and can be sorted if they lie too close together for a night.
    is_shuffled = (changes[falls] >= -np.ptp(times) / 2).any()
    if is_shuffled:
        is_unsure = falls & np.isin(groups[rows], groups[times - earliest[groups] > DAY / 2])
    else:
        is_unsure = falls
    if is_unsure.any():
        raise DatasetError(
            f"{where(int(rows[is_unsure.argmax()]))}: '{name}' goes back, and has no date to tell whether a new day "
            f"began. Give dataset.time a column with the whole date. {_KEEP_ORDER}"
        )
    return times


def refuse_wrapping(times: Array, groups: Array, files: Array, name: str, where: Where) -> None:
    """Raises if a number, such as a weekday's, wraps around within an episode whose rows were otherwise in order."""
    rows, changes = _changes(times, groups * (files.max() + 1) + files)
    against = changes * np.sign(changes).sum() < 0
    # Only large jumps count, since shuffled rows also take small steps backwards. A full date never wraps around.
    if against.any() and times.max() < DAY and (abs(changes[against]) > np.ptp(times) / 2).all():
        raise DatasetError(
            f"{where(int(rows[against.argmax()]))}: '{name}' seems to start anew, and sorting by it would tear the "
            f"episode apart. Give dataset.time a column that only rises, such as the whole date. {_KEEP_ORDER}"
        )


def in_time(readings: list[Array], groups: Array, name: str, where: Where) -> Array:
    """Returns the order that sorts the rows by group, then by time. All readings of the dates must agree on it."""
    order, *others = (np.lexsort((reading, groups)) for reading in readings)
    for other in others:
        differs = order != other
        if differs.any():
            problem = f"the date in '{name}' may have the day or the month first, and the rows' order depends on which"
            raise DatasetError(f"{where(int(order[differs.argmax()]))}: {problem}. {_YEAR_FIRST}")
    together = np.diff(groups[order]) == 0
    # Rows with the same time keep the file's order, which can be trusted only if that runs forwards.
    shuffled = np.isin(groups[order[1:]], groups[order[1:]][together & (np.diff(order) < 0)])
    tied = np.flatnonzero(together & shuffled & (np.diff(readings[0][order]) == 0))
    if len(tied):
        first, second = order[tied[0] : tied[0] + 2]
        raise DatasetError(
            f"{where(second)}: '{name}' is the same as in {where(first)}, so their order is unknown. "
            f"Give dataset.time a finer column. {_TELL_APART}"
        )
    return order


def refuse_ties(times: Array, episodes: Array, name: str, where: Where) -> None:
    """Raises if two steps of an episode have one time, as where the rows of two sources have the same label."""
    tied = np.flatnonzero((np.diff(episodes) == 0) & (np.diff(times) == 0))
    if len(tied):
        first = int(tied[0])
        raise DatasetError(
            f"{where(first + 1)}: '{name}' is the same as in {where(first)}, within one episode. {_TELL_APART} "
            "If they are steps that follow each other in the file's order, set dataset.time=false."
        )


def _steps_of(clock: Clock, times: Array, rows: Array, following: Array) -> Array:
    """Returns the change from each row to the next, under the reading of the dates that is most in order."""
    readings = [reading[following[rows]] - reading[rows] for reading in times.T]
    changes: Array = min(readings, key=lambda own: (np.isnan(own).sum(), min((own < 0).sum(), (own > 0).sum())))
    if clock.is_time_of_day:
        # Midnight is passed in the direction that makes the step shorter.
        backwards = (changes % DAY > DAY / 2) & (changes < 0).any()
        return np.where(backwards, changes % DAY - DAY, changes % DAY)
    return changes


def check_file_order(
    clocks: Mapping[Clock, Array], following: Array, ends_come_last: bool, where: Where, tell: Tell
) -> None:
    """Raises if a column shows that the file's order is not that of time.

    A column that only may be the time, such as `due_date`, counts for less than ends or a clock that are in order.
    """
    rows = np.flatnonzero(following >= 0)
    changes = {clock: _steps_of(clock, times, rows, following) for clock, times in clocks.items()}
    is_confirmed = ends_come_last or any(
        clock.is_certain and (own > 0).any() and not (own < 0).any() for clock, own in changes.items()
    )
    for clock, own in changes.items():
        falls = int((own < 0).sum())
        rises = int((own > 0).sum())
        if not falls:
            continue
        first = where(following[rows[(own < 0).argmax()]])
        problem = f"'{clock.name}' goes back {falls:,} time(s) within an episode, first in {first}."
        advice = f"If it is the time, set dataset.time={clock.name}."
        if clock.is_certain or (not is_confirmed and (clock.is_date or falls > 2 * rises)):
            raise DatasetError(f"{problem} {advice} {_KEEP_ORDER}")
        if falls > 2 * rises or 2 * falls < rises:
            tell(DEBUG, f"{problem} {advice}")
