"""Tells episodes that were copied, as in a file that was appended twice, from those that repeat by nature."""

import numpy as np

from reinforge.data.datasets.disk import Dataset, chunks
from reinforge.data.datasets.recognising import Episodes
from reinforge.spaces.leaves import Array
from reinforge.spaces.ragged import is_ragged

_EXCEPTIONS = 0.1
"""The share of the repeated episodes that may look like chance, if they are to count as copies."""


def has_fractions(dataset: Dataset) -> bool:
    """Returns whether observations are measurements. The type does not tell, since tables are read as floats."""
    agent, table = dataset
    columns = {leaf.name: table[leaf.name] for leaf in agent.observation_leaves if leaf.name in table.columns}
    columns = {name: column for name, column in columns.items() if not is_ragged(column) and column.dtype.kind == "f"}
    rows = np.arange(len(table))
    return any((column[part] % 1).any() for column in columns.values() for part in chunks(rows, {"": column}))


def has_copies(dataset: Dataset) -> bool:
    """Returns whether some episodes are equal, and chance does not explain it.

    Episodes that repeat by nature will come up in deployment too, so a split that parted them by content would mislead.
    """
    episodes = Episodes(dataset)
    _, first, counts = np.unique(episodes.whole, return_index=True, return_counts=True)
    repeated = counts[counts > 1]
    if not len(repeated):
        return False
    exceptions = _EXCEPTIONS * len(repeated)
    # Where the same observations come up again, they often meet other actions or rewards.
    treated_otherwise = len(first) - len(np.unique(episodes.seen))
    usual = np.bincount(repeated).argmax()
    has_few_kinds = usual > len(counts)
    if treated_otherwise > exceptions or has_few_kinds:
        return False
    # Copying repeats episodes equally often, and chance does not. But chance never repeats a series of measurements.
    if (repeated != usual).sum() <= exceptions:
        return True
    return bool(np.median(episodes.lengths[first[counts > 1]]) > 1) and has_fractions(dataset)


def originals(dataset: Dataset) -> Array:
    """Returns for each row the number of the first episode that equals its own."""
    episodes = Episodes(dataset)
    _, first, kind = np.unique(episodes.whole, return_index=True, return_inverse=True)
    stream = dataset.table["stream"]
    original = np.arange(stream.max() + 1)
    original[episodes.streams] = episodes.streams[first[kind]]
    return np.asarray(original[stream])


def without_copies(dataset: Dataset, is_unseen: Array) -> Array:
    """Narrows the rows that a policy has not learned from to one of each content, of which it has learned no copy."""
    original = originals(dataset)
    is_first = original == dataset.table["stream"]
    return np.asarray(is_unseen & is_first & ~np.isin(original, original[~is_unseen]))
