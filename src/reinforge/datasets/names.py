"""Puts a table's columns in order by their names: those of a space's keys, or those that a policy learned from."""

import math
import re
from collections.abc import Sequence
from itertools import takewhile
from logging import WARNING

from reinforge.contract.columns import Column
from reinforge.datasets.spool import Tell
from reinforge.errors import DatasetError
from reinforge.spaces import Leaf

_PREFIXES = {"observation": ["obs", "observation", "observations", "state"], "action": ["act", "action", "actions"]}
_AXES = {"x": 0, "y": 1, "z": 2}


def _parts(name: object) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(name)).lower())


def same_name(name: str, among: Sequence[str]) -> str | None:
    """The name as it stands, or else the only one that differs from it just in case and punctuation."""
    alike = [name] if name in among else [it for it in among if _parts(it) == _parts(name) != []]
    return alike[0] if len(alike) == 1 else None


def _place(name: str, leaves: Sequence[Leaf], prefixes: list[list[str]]) -> tuple[int, list[int]] | None:
    """The leaf that a column such as `pos`, `obs_pos` or `obs.pos[1]` is named after, and its index there."""
    parts, found = _parts(name), []
    for rest in [parts, *(parts[len(it) :] for it in prefixes if parts[: len(it)] == it)]:
        for number, leaf in enumerate(leaves):
            for start in (at for at, key in enumerate(leaf.path) if isinstance(key, str)):
                key = [part for step in leaf.path[start:] for part in _parts(step)]
                index = rest[len(key) :]
                if key and rest[: len(key)] == key and all(it.isdecimal() or it in _AXES for it in index):
                    found.append(((len(index), start), number, [int(_AXES.get(it, it)) for it in index]))
    best = [it for it in found if it[0] == min(found)[0]]
    return best[0][1:] if len({it[1] for it in best}) == 1 else None


def key_places(names: Sequence[str], leaves: Sequence[Leaf], setting: str) -> dict[str, tuple[int, list[int]]]:
    """For each column that is named after a key: the number of that leaf, and the column's index in it."""
    shared = takewhile(lambda parts: len(set(parts)) == 1, zip(*map(_parts, names), strict=False))
    prefixes = [[it] for it in _PREFIXES[setting]] + [[parts[0] for parts in shared]]
    return {name: place for name in names if (place := _place(name, leaves, prefixes))}


def by_keys(columns: list[Column], leaves: Sequence[Leaf], setting: str, tell: Tell) -> list[Column]:
    """In the order in which they fill the leaves."""
    sizes = [math.prod(leaf.shape) for leaf in leaves]
    if (total := sum(it.size for it in columns)) != sum(sizes):
        raise DatasetError(f"dataset.{setting}: gives {total} values a row, but the env's space has {sum(sizes)}.")
    if not any(isinstance(key, str) for leaf in leaves for key in leaf.path):
        return columns
    places = key_places([it.name for it in columns], leaves, setting)

    def misplaced(order: list[Column]) -> list[Column]:
        owners = iter([number for number, size in enumerate(sizes) for _ in range(size)])
        filled = [(it, {next(owners) for _ in range(it.size)}) for it in order]
        return [it for it, numbers in filled if it.name in places and numbers != {places[it.name][0]}]

    if len(places) == len(columns) and not misplaced(ordered := sorted(columns, key=lambda it: places[it.name])):
        return ordered
    keys = ", ".join(f"{leaf.name.partition('/')[2]} ({size})" for leaf, size in zip(leaves, sizes, strict=True))
    # `obs_0` is no evidence, even where a key is called `obs`.
    if wrong := [it.name for it in misplaced(columns) if leaves[places[it.name][0]].path[-1] not in _PREFIXES[setting]]:
        raise DatasetError(
            f"dataset.{setting}: the column '{wrong[0]}' is named after one key, but stands in the place of another. "
            f"Name every column after its key, or list them in this order, with these numbers of values: {keys}."
        )
    if len(leaves) > 1:
        problem = f"dataset.{setting}: not all columns are named after the env's keys"
        tell(WARNING, f"{problem}, so {', '.join(it.name for it in columns)} fill, in this order: {keys}.")
    return columns


def as_before(names: list[str], before: Sequence[Column], setting: str, tell: Tell) -> list[str]:
    """In the order of the columns that a policy learned from."""
    found, learned = [same_name(it.name, names) for it in before], ", ".join(it.name for it in before)
    if None not in found:
        if extra := [name for name in names if name not in found]:
            tell(WARNING, f"dataset.{setting}: the policy has no place for {', '.join(extra)}, which is left out.")
        return [name for name in found if name]
    if any(name and names.index(name) != at for at, name in enumerate(found)):
        raise DatasetError(
            f"dataset.{setting}: the policy learned from the columns {learned}, but '{before[found.index(None)].name}' "
            f"is not among {', '.join(names)}. Rename the columns, or list them in the policy's order."
        )
    tell(WARNING, f"dataset.{setting}: {', '.join(names)} take the places of the policy's {learned}, in this order.")
    return names


def by_words(masks: list[Column], words: Sequence[str]) -> list[Column]:
    """The columns of an action mask, such as `can_heat` and `can_idle`, in the order of the action's words."""

    def word_of(column: Column) -> str:
        padded = f" {' '.join(_parts(column.name))} "
        return max((it for it in words if f" {' '.join(_parts(it))} " in padded), key=len, default="")

    if sorted(map(word_of, masks)) != sorted(words):
        raise DatasetError(f"dataset.mask: needs one column named after each of the actions {', '.join(words)}.")
    return sorted(masks, key=lambda it: words.index(word_of(it)))


def warn_if_misnumbered(names: Sequence[str], setting: str, tell: Tell) -> None:
    """For the matches of a pattern, which keep the file's order, though `obs_10` may stand before `obs_2` there."""
    numbered = [re.fullmatch(r"(\D*)(\d+)\D*", name) for name in names]
    if all(numbered) and len({it[1] for it in numbered if it}) == 1:
        numbers = [int(it[2]) for it in numbered if it]
        if numbers != sorted(numbers):
            problem = f"dataset.{setting}: the columns keep the file's order, {', '.join(names)}"
            tell(WARNING, f"{problem}, which is not that of their numbers. List them to choose the order.")
