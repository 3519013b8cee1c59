"""Goes through prompts or conversations in shuffled passes."""

import numpy as np

from reinforge.core.seeding import derive_seed
from reinforge.spaces.leaves import Array


def in_shuffled_passes(places: Array, count: int, seed: int) -> Array:
    """Returns the item at each place of an endless list, which has all `count` items in one order after another."""
    passes, within = np.divmod(places, count)
    items = np.empty_like(places)
    for number in np.unique(passes).tolist():
        order = np.random.default_rng(derive_seed(seed, number)).permutation(count)
        items[passes == number] = order[within[passes == number]]
    return items
