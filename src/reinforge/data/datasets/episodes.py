"""Works out which rows of a table form an episode, and in which order."""

from collections.abc import Callable, Sequence
from logging import DEBUG, INFO, WARNING

import numpy as np

from reinforge.core.errors import DatasetError
from reinforge.core.spaces import Array
from reinforge.data.datasets.disk import Tell

Where = Callable[[int], str]

_SECONDS_A_DAY = 86_400


def by_label(labels: Array, files: Array, ends: Array, timed: bool, paths: Sequence[str], tell: Tell) -> Array:
    """Returns each row's episode, from its episode label.

    Several files may each number their episodes from the start, or may be pieces of one log.
    """
    streams, latest, count = np.empty(len(labels), np.int64), np.full(labels.max() + 1, -1), 0
    ended = np.zeros(len(latest), np.bool_)
    starts = np.searchsorted(files, np.arange(len(paths) + 1))
    for index, path in enumerate(paths):
        rows = slice(starts[index], starts[index + 1])
        own, ending = np.unique(labels[rows]), labels[rows][ends[rows]]
        if len(shared := own[latest[own] >= 0]):
            # With a time column, the file that holds an episode's end may be listed before the one with its start.
            if ended[np.intersect1d(shared, ending) if timed else shared].any():
                tell(INFO, f"{path} uses the labels of finished episodes again, so its episodes are new ones.")
            elif labels[starts[index - 1]] in shared:
                problem = f"{path} repeats episode labels of an earlier file, and its episodes are taken as new ones."
                tell(WARNING, f"{problem} If they continue those, join the files into one.")
            else:
                tell(INFO, f"{path} continues {len(shared):,} unfinished episode(s) of an earlier file.")
                own = np.setdiff1d(own, shared)
        latest[own], ended[own] = count + np.arange(len(own)), False
        streams[rows], ended[ending], count = latest[labels[rows]], True, count + len(own)
    return streams


def by_ends(over: Array, files: Array, paths: Sequence[str], tell: Tell) -> Array:
    """Returns each row's episode, where a new one starts after each end and with each file."""
    over, lasts = over.copy(), np.flatnonzero(np.diff(files))
    for last in lasts[~over[lasts]]:
        problem = f"{paths[files[last]]} stops within an episode, which is taken as cut short."
        tell(WARNING, f"{problem} If the next file continues it, join the files into one.")
    over[lasts] = True
    return np.asarray(np.cumsum(over) - over)


def in_time(times: Array, groups: Array, name: str, where: Where) -> Array:
    """Returns the order that sorts the rows by group, then by time.

    `times` has one column for each way to read the dates.
    """
    possible = [it for it in times.T if not np.isnan(it).any()]
    advice = "Write the dates with the year first, as in 2024-01-31."
    if not possible:
        row = int(np.isnan(times).argmax(0).max())
        raise DatasetError(f"{where(row)}: '{name}' has day and month in another order than rows above it. {advice}")
    order, *others = (np.lexsort((it, groups)) for it in possible)
    for other in others:
        if (differs := order != other).any():
            problem = f"the date in '{name}' may have the day or the month first, and the rows' order depends on which"
            raise DatasetError(f"{where(int(order[differs.argmax()]))}: {problem}. {advice}")
    together = np.diff(groups[order]) == 0
    # Rows with the same time keep the file's order, which can be trusted only if that runs forwards.
    shuffled = np.isin(groups[order[1:]], groups[order[1:]][together & (np.diff(order) < 0)])
    if len(tied := np.flatnonzero(together & shuffled & (np.diff(possible[0][order]) == 0))):
        first, second = order[tied[0] : tied[0] + 2]
        raise DatasetError(
            f"{where(second)}: '{name}' is the same as in {where(first)}, so their order is unknown. "
            "Give dataset.time a finer column, or tell their episodes apart with dataset.episode."
        )
    return order


def warn_if_backwards(name: str, times: Array, following: Array, where: Where, tell: Tell) -> None:
    """Warns if a column that looks like a time runs backwards, in a table that is taken in the file's order."""
    rows = np.flatnonzero(following >= 0)
    changes = [it[following[rows]] - it[rows] for it in times.T if not np.isnan(it).all()]
    # Dates with several readings are judged by the one under which they are most in order.
    changes.sort(key=lambda it: (np.isnan(it).sum(), min((it < 0).sum(), (it > 0).sum())))
    if not changes or not (falls := changes[0] < 0).any():
        return
    advice = f"If it is the time, set dataset.time={name}."
    if falls.sum() > 2 * (rises := (changes[0] > 0).sum()):
        tell(WARNING, f"'{name}' falls within the episodes, so they seem to run backwards in time. {advice}")
    elif 2 * falls.sum() < rises:
        first = where(following[rows[falls.argmax()]])
        tell(DEBUG, f"'{name}' goes back {falls.sum():,} time(s) within an episode, first in {first}. {advice}")


def warn_if_wrapping(name: str, times: Array, groups: Array, files: Array, where: Where, tell: Tell) -> None:
    """Warns if a time of day, such as 23:30, wraps around within an episode whose rows were already in order."""
    order = np.argsort(groups, kind="stable")
    together = (np.diff(groups[order]) == 0) & (np.diff(files[order]) == 0)
    changes = np.where(together, np.diff(times[order]), 0)
    against = changes * np.sign(changes).sum() < 0
    # Only large jumps count, since shuffled rows also take small steps backwards. A full date never wraps around.
    if against.any() and times.max() < _SECONDS_A_DAY and (abs(changes[against]) > np.ptp(times) / 2).all():
        problem = f"{where(int(order[against.argmax() + 1]))}: '{name}' seems to start anew, as at midnight"
        tell(WARNING, f"{problem}, and sorting by it then tears the episode apart. Give dataset.time the whole date.")
