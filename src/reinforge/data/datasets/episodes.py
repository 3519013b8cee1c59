"""Works out which rows of a table form an episode, where several files may be the pieces of one log."""

from dataclasses import dataclass
from itertools import pairwise
from logging import INFO

import numpy as np

from reinforge.core.errors import DatasetError
from reinforge.data.datasets.disk import Tell
from reinforge.data.datasets.settings import DatasetSettings
from reinforge.data.datasets.times import DAY
from reinforge.spaces.leaves import Array


@dataclass(frozen=True)
class Files:
    """The rows of all files, which are one file after the other."""

    settings: DatasetSettings
    file: Array
    """Each row's file."""
    over: Array
    """Whether each row ends its episode."""
    time: Array | None
    is_time_of_day: bool
    tell: Tell

    def _in_order(self) -> list[tuple[str, Array]]:
        """Returns each file's path and rows. The time decides their order if it can, since `10.csv` sorts first."""
        starts = np.searchsorted(self.file, np.arange(len(self.settings.path) + 1))
        files = [(path, np.arange(*span)) for path, span in zip(self.settings.path, pairwise(starts), strict=True)]
        time = self.time
        if time is None or self.is_time_of_day:
            return files
        return sorted(files, key=lambda file: time[file[1]].min())

    def _spans(self, rows: Array, labels: Array) -> tuple[Array, Array]:
        """Returns the time at which each of the rows' labels starts, and at which it stops."""
        assert self.time is not None
        if self.is_time_of_day:
            within = rows
        else:
            within = self.time[rows]
        order = rows[np.lexsort((within, labels[rows]))]
        firsts = np.flatnonzero(np.diff(labels[order], prepend=-1))
        return self.time[order[firsts]], self.time[order[np.append(firsts[1:], len(order)) - 1]]

    def _time_goes_on(self, earlier: Array, later: Array, labels: Array) -> bool | None:
        """Returns whether the later rows continue the earlier ones of their label, or None if the time cannot tell."""
        if self.time is None:
            return None
        starts, stops = self._spans(earlier, labels)
        restarts = self._spans(later, labels)[0]
        if self.is_time_of_day:
            follows = (restarts - stops) % DAY <= DAY / 2
            if follows.all() and (restarts != starts).all():
                return True
            return None
        if (restarts == starts).all():
            return False
        # Episodes that were played one after the other were not all open when the file ended.
        order = np.argsort(starts)
        took_turns = len(starts) > 1 and (starts < stops).all() and (stops[order[:-1]] < starts[order[1:]]).all()
        if (restarts >= stops).all() and not took_turns:
            return True
        return None

    def _continues(self, by_the_data: bool | None, doubt: str) -> bool:
        if self.settings.continued is not None:
            return self.settings.continued
        if by_the_data is None:
            raise DatasetError(
                f"{doubt} Set dataset.continued to true if the files are pieces of one log, or to false."
            )
        return by_the_data

    def by_label(self, labels: Array) -> Array:
        """Returns each row's episode. Files may each number their episodes from the start, or continue them."""
        streams = np.full(len(labels), -1)
        latest = np.full(labels.max() + 1, -1)
        ended = np.zeros(len(latest), np.bool_)
        count = 0
        first_label = -1
        for path, rows in self._in_order():
            new = np.unique(labels[rows])
            shared = new[latest[new] >= 0]
            if ended[shared].any() and not self.settings.continued:
                self.tell(INFO, f"{path} uses the labels of finished episodes again, so its episodes are new ones.")
            elif not ended[shared].all():
                shared = shared[~ended[shared]]
                earlier = np.flatnonzero(np.isin(streams, latest[shared]))
                goes_on = self._time_goes_on(earlier, rows[np.isin(labels[rows], shared)], labels)
                if goes_on is None and first_label not in shared:
                    # A file that counted from the start would repeat the first label.
                    goes_on = True
                if self._continues(goes_on, f"{path} repeats the labels of unfinished episodes of an earlier file."):
                    self.tell(INFO, f"{path} continues {len(shared):,} unfinished episode(s) of an earlier file.")
                    new = np.setdiff1d(new, shared)
            latest[new] = count + np.arange(len(new))
            count += len(new)
            streams[rows] = latest[labels[rows]]
            ended[new] = False
            ended[labels[rows][self.over[rows]]] = True
            first_label = labels[rows].min()
        return streams

    def joined(self, has_ends: bool) -> Array:
        """Returns a group for each row of a table without labels. A file shares the group of one that it continues."""
        groups = np.zeros(len(self.file), np.int64)
        unlabelled = np.zeros(len(self.file), np.int64)
        for (path, earlier), (_, later) in pairwise(self._in_order()):
            last = earlier[-1]
            if self.time is not None and not self.is_time_of_day:
                last = earlier[np.argsort(self.time[earlier], kind="stable")[-1]]
            # Without a column of ends, files are the only thing that separates episodes.
            if has_ends:
                goes_on = self._time_goes_on(earlier, later, unlabelled)
            else:
                goes_on = False
            continues = not self.over[last] and self._continues(goes_on, f"{path} stops within an episode.")
            groups[later] = groups[last] if continues else groups[last] + 1
        return groups


def by_ends(over: Array, groups: Array) -> Array:
    """Returns each row's episode, where a new one starts after each end and with each group."""
    is_last = over | (np.diff(groups, append=groups[-1]) != 0)
    return np.asarray(np.cumsum(is_last) - is_last)


def unfinished(stream: Array, over: Array, last_rows: Array) -> Array:
    """Returns for each row whether the log stops within its episode, which can be so for those of `last_rows`.

    An episode that is as long as the longest has reached its time limit, even if nothing marks that.
    """
    lengths = np.bincount(stream)
    is_open = np.zeros(len(lengths), np.bool_)
    is_open[stream[last_rows]] = True
    is_open[stream[over]] = False
    return np.asarray((is_open & (lengths < lengths.max()))[stream])
