"""Matches the names of a table's columns to the keys of a Dict space."""

import math
import re
from collections.abc import Sequence
from itertools import takewhile

from reinforge.spaces.columns import Column
from reinforge.spaces.leaves import Leaf

PREFIXES = {"observation": ["obs", "observation", "observations", "state"], "action": ["act", "action", "actions"]}
_AXES = {"x": 0, "y": 1, "z": 2}


def parts_of(name: object) -> list[str]:
    """Splits a name into lower-case words and numbers, ignoring its punctuation."""
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(name)).lower())


def _place(name: str, leaves: Sequence[Leaf], prefixes: list[list[str]]) -> tuple[int, list[int]] | None:
    """Returns the leaf that a column such as `pos`, `obs_pos` or `obs.pos[1]` is named after, and its index there."""
    parts = parts_of(name)
    found = []
    unprefixed = [parts[len(prefix) :] for prefix in prefixes if parts[: len(prefix)] == prefix]
    for rest in [parts, *unprefixed]:
        for number, leaf in enumerate(leaves):
            starts = [at for at, step in enumerate(leaf.path) if isinstance(step, str)]
            for start in starts:
                key = [part for step in leaf.path[start:] for part in parts_of(step)]
                index = rest[len(key) :]
                if key and rest[: len(key)] == key and all(part.isdecimal() or part in _AXES for part in index):
                    found.append(((len(index), start), number, [int(_AXES.get(part, part)) for part in index]))
    best = [match for match in found if match[0] == min(found)[0]]
    if len({match[1] for match in best}) == 1:
        return best[0][1:]
    return None


def key_places(names: Sequence[str], leaves: Sequence[Leaf], setting: str) -> dict[str, tuple[int, list[int]]]:
    """Maps each column that is named after a key to the number of that leaf and the column's index within it."""
    shared = takewhile(lambda parts: len(set(parts)) == 1, zip(*map(parts_of, names), strict=False))
    prefixes = [[prefix] for prefix in PREFIXES[setting]] + [[parts[0] for parts in shared]]
    places = {name: _place(name, leaves, prefixes) for name in names}
    return {name: place for name, place in places.items() if place}


def misplaced(columns: Sequence[Column], leaves: Sequence[Leaf], setting: str) -> dict[str, Leaf]:
    """Finds the columns that, in this order, would fill the wrong leaf, and maps each to the leaf it is named after."""
    places = key_places([column.name for column in columns], leaves, setting)
    found = {}
    owners = (number for number, leaf in enumerate(leaves) for _ in range(math.prod(leaf.shape)))
    for column in columns:
        filled = {next(owners) for _ in range(column.size)}
        if column.name in places:
            named, _ = places[column.name]
            if filled != {named}:
                found[column.name] = leaves[named]
    return found


def in_key_order(columns: Sequence[Column], leaves: Sequence[Leaf], setting: str) -> list[Column] | None:
    """Returns the columns in the order in which they fill the leaves, or None if their names do not settle it."""
    places = key_places([column.name for column in columns], leaves, setting)
    given_size = sum(column.size for column in columns)
    wanted_size = sum(math.prod(leaf.shape) for leaf in leaves)
    if len(places) < len(columns) or given_size != wanted_size:
        return None
    ordered = sorted(columns, key=lambda column: places[column.name])
    if misplaced(ordered, leaves, setting):
        return None
    return ordered
