"""Recognises the episodes that a policy learned from by their content, in any order and in any file."""

import base64
import hashlib
from collections.abc import Iterable

import numpy as np

from reinforge.data.datasets.disk import Dataset, chunks, earned_rewards
from reinforge.spaces.learned_from import Fingerprints
from reinforge.spaces.leaves import Array
from reinforge.spaces.ragged import is_ragged

_MOST_KEPT = 4096
# `seen` is a hash of the observations alone, or 0 if several episodes share them.
_RECORD = np.dtype([("whole", "<u8"), ("seen", "<u4"), ("count", "<u4")])


def _mixed(values: Array) -> Array:
    """Scrambles 64-bit words as SplitMix64 does. Stored fingerprints depend on it."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(values ^ (values >> np.uint64(31)))


def _of_rows(values: Array) -> Array:
    if is_ragged(values):
        return np.frombuffer(b"".join(hashlib.sha256(own.tobytes()).digest()[:8] for own in values), "<u8")
    # Adding 0 turns -0.0 into 0.0, which another export may have written instead.
    if values.dtype.kind == "f":
        values = values + 0
    raw = np.ascontiguousarray(values).reshape(len(values), -1).view(np.uint8)
    words = np.pad(raw, ((0, 0), (0, -raw.shape[1] % 8))).view("<u8")
    return np.asarray(_mixed(words ^ _mixed(np.arange(words.shape[1], dtype=np.uint64))).sum(1))


class Episodes:
    """The hashes of each episode that has a step, in the dataset's order."""

    def __init__(self, dataset: Dataset) -> None:
        agent, table = dataset
        earned = earned_rewards(table)
        rows = np.flatnonzero(~np.isnan(earned))
        self._rows = rows[np.argsort(table["stream"][rows], kind="stable")]
        self.streams, self._starts = np.unique(table["stream"][self._rows], return_index=True)
        self.lengths = np.diff(self._starts, append=len(self._rows))
        seen = self._hashed(table[leaf.name] for leaf in agent.observation_leaves if leaf.name in table.columns)
        steps = _mixed(seen) ^ self._hashed(table[leaf.name] for leaf in agent.action_leaves)
        self._so_far = _mixed(steps) ^ self._hashed([earned])
        lasts = self._starts + self.lengths - 1
        self.seen = seen[lasts]
        self.steps = steps[lasts]
        self.whole = self._so_far[lasts]
        self.begin_differently = len(np.unique(seen[self._starts])) == len(self._starts)

    def _hashed(self, columns: Iterable[Array]) -> Array:
        """Returns for each step the hash of its episode up to there."""
        hashes = _mixed((np.arange(len(self._rows)) - np.repeat(self._starts, self.lengths)).astype(np.uint64))
        for column in columns:
            parts = [_of_rows(column[part]) for part in chunks(self._rows, {"": column})]
            hashes = _mixed(hashes ^ np.concatenate(parts))
        sums = np.cumsum(hashes)
        return np.asarray(sums - np.repeat((sums - hashes)[self._starts], self.lengths))

    def continuing(self, records: Array) -> Array:
        """Marks the episodes that begin with one of these, which was still open when it was recorded."""
        if not len(records):
            return np.zeros(len(self.whole), np.bool_)
        return np.asarray(np.logical_or.reduceat(_copies(self._so_far, records), self._starts))

    def begin_once_with(self, records: Array) -> Array:
        """Marks the records with which exactly one episode begins. By chance, many begin like a short one."""
        beginnings, counts = np.unique(self._so_far[np.isin(self._so_far, records["whole"])], return_counts=True)
        return np.isin(records["whole"], beginnings[counts == 1])


def fingerprints(dataset: Dataset, is_held: Array) -> Fingerprints:
    """Returns the hashes by which `not_learned` finds these episodes again. `is_held` marks the rows held out.

    Keeps the lowest hashes of the episodes that are not held out, which are a fair sample of them.
    """
    episodes = Episodes(dataset)
    learned = np.flatnonzero(~np.isin(episodes.streams, dataset.table["stream"][is_held]))
    whole, first, counts = np.unique(episodes.whole[learned], return_index=True, return_counts=True)
    _, kind, sharing = np.unique(episodes.seen, return_inverse=True, return_counts=True)
    records = np.zeros(len(whole), _RECORD)
    records["whole"] = whole
    records["seen"] = (episodes.seen.astype(np.uint32) * (sharing[kind] == 1))[learned[first]]
    records["count"] = counts
    return Fingerprints(
        episodes=len(episodes.streams),
        learned=len(learned),
        total=f"{int(episodes.steps.sum()):x}",
        sample=base64.b64encode(records[:_MOST_KEPT].tobytes()).decode(),
    )


def _in_one_piece(episodes: Episodes, known: Fingerprints) -> Array:
    """Marks the stretch that holds exactly the earlier dataset, in whatever order, if there is one."""
    sums: Array = np.cumsum(np.append(np.uint64(0), episodes.steps))
    starts = np.flatnonzero(sums[known.episodes :] - sums[: -known.episodes] == np.uint64(int(known.total, 16)))
    is_within = np.zeros(len(episodes.steps), np.bool_)
    if len(starts):
        is_within[starts[0] : starts[0] + known.episodes] = True
    return is_within


def _is_beyond_chance(episodes: Episodes, records: Array, learned: int) -> bool:
    """Returns whether the matches are copies. Leaving out new episodes that only look the same would bias a mean."""
    is_found = np.isin(records["whole"], episodes.whole)
    is_single = records["count"] == 1
    is_hit = is_found & is_single
    hits = int((is_hit | (episodes.begin_once_with(records) & is_single)).sum())
    # If the same customers come back and are treated otherwise, some are also treated alike.
    treated_otherwise = int((~is_found & np.isin(records["seen"], episodes.seen.astype(np.uint32))).sum())
    if 10 * treated_otherwise > hits:
        return False
    # Where episodes begin alike, a few open ones may be so short that others begin like them by chance.
    if is_single.all() and (is_hit.any() or 2 * hits > len(records) or (hits and episodes.begin_differently)):
        return True
    # Good-Turing: the episodes that occurred twice tell how often those that occurred once come up again.
    doubles = int((records["count"] == 2).sum()) + 1
    expected = 2 * (doubles + 2 * doubles**0.5) * len(episodes.whole) / learned
    return bool(hits > expected + 3 * expected**0.5)


def _copies(hashes: Array, records: Array) -> Array:
    """Marks as many episodes of each content as were learned from."""
    order = np.argsort(hashes, kind="stable")
    ordered = hashes[order]
    at = np.searchsorted(records["whole"], ordered).clip(max=len(records) - 1)
    earlier = np.arange(len(order)) - np.searchsorted(ordered, ordered)
    is_copy = np.zeros(len(order), np.bool_)
    is_copy[order] = (records["whole"][at] == ordered) & (earlier < records["count"][at])
    return is_copy


def _within_reach(is_found: Array, count: int) -> Array:
    """Marks where a stretch of `count` episodes can lie that holds all those found. If none can, it marks all."""
    first, last = np.flatnonzero(is_found)[[0, -1]]
    places = np.arange(len(is_found))
    return np.asarray((last - first >= count) | ((last - count < places) & (places < first + count)))


def not_learned(dataset: Dataset, known: Fingerprints) -> Array | None:
    """Returns for each row whether its episode is surely not one that was learned from, or None if none of them is."""
    episodes = Episodes(dataset)
    records = np.frombuffer(base64.b64decode(known.sample), _RECORD)
    suspects = _in_one_piece(episodes, known)
    is_in_one_piece = suspects.any()
    if not is_in_one_piece:
        if not _is_beyond_chance(episodes, records, known.learned):
            return None
        suspects = ~suspects
    hashes = episodes.whole[suspects]
    is_learned = _copies(hashes, records)
    # An episode whose reward was corrected, or that has gone on since, is still the one that was learned from.
    lost = records[~np.isin(records["whole"], hashes)]
    has_changed = np.isin(episodes.seen[suspects].astype(np.uint32), lost["seen"])
    has_changed |= episodes.continuing(lost)[suspects]
    is_learned |= has_changed
    is_sample = records["count"].sum() < known.learned
    if is_sample and has_changed.any():
        # Others will have changed too, and may now have any hash. Only their place is left to tell them by.
        is_learned = _within_reach(is_learned, known.episodes)
    elif is_sample:
        # Nothing is known about the hashes above the sample's.
        is_learned |= hashes > records["whole"][-1]
    if is_in_one_piece:
        # If some are not found, as with other rewards, it is not known which of them were held out.
        is_learned |= is_learned.sum() < known.learned
    return np.asarray(~np.isin(dataset.table["stream"], episodes.streams[suspects][is_learned]))
