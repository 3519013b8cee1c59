"""Orders a table's columns by matching their names to a space's keys, or to the columns a policy learned from."""

import math
import re
from collections.abc import Sequence

from reinforge.core.errors import DatasetError
from reinforge.spaces.columns import Column
from reinforge.spaces.keys import PREFIXES, in_key_order, parts_of
from reinforge.spaces.leaves import Leaf

_LATER = {"next", "new", "after", "prime", "future"}


def same_name(name: str, among: Sequence[str]) -> str | None:
    """Returns the name if it is there, or else the only one that differs just in case and punctuation, or None."""
    if name in among:
        alike = [name]
    else:
        alike = [other for other in among if parts_of(other) == parts_of(name) != []]
    return alike[0] if len(alike) == 1 else None


def by_keys(columns: list[Column], leaves: Sequence[Leaf], setting: str) -> list[Column]:
    """Returns the columns in the order in which they fill the leaves of the env's space."""
    sizes = [math.prod(leaf.shape) for leaf in leaves]
    total = sum(column.size for column in columns)
    if total != sum(sizes):
        raise DatasetError(f"dataset.{setting}: gives {total} values a row, but the env's space has {sum(sizes)}.")
    if not any(isinstance(key, str) for leaf in leaves for key in leaf.path):
        return columns
    ordered = in_key_order(columns, leaves, setting)
    if ordered or len(leaves) == 1:
        return ordered or columns
    keys = ", ".join(f"{leaf.name.partition('/')[2]} ({size})" for leaf, size in zip(leaves, sizes, strict=True))
    raise DatasetError(
        f"dataset.{setting}: the names {', '.join(column.name for column in columns)} do not say which key of the "
        f"env each one fills. Name them after the keys, as `key` or `key_0`, with these numbers of values: {keys}."
    )


def as_before(names: list[str], before: Sequence[Column], setting: str, path: str, source: str) -> list[str]:
    """Returns those of the names that `source`, a policy or an earlier file, has too, and in its order."""
    if setting == "action" and len(names) == len(before) == 1:
        return names
    ordered = []
    for column in before:
        name = same_name(column.name, names)
        if name is None:
            raise DatasetError(
                f"dataset.{setting}: {path} has no column '{column.name}', which {source} has. It has "
                f"{', '.join(names)}. Rename the columns to {', '.join(column.name for column in before)}."
            )
        ordered.append(name)
    return ordered


def by_words(masks: list[Column], words: Sequence[str]) -> list[Column]:
    """Sorts the columns of an action mask, such as `can_heat` and `can_idle`, into the order of the action's words."""

    def word_of(column: Column) -> str:
        padded = f" {' '.join(parts_of(column.name))} "
        return max((word for word in words if f" {' '.join(parts_of(word))} " in padded), key=len, default="")

    if sorted(map(word_of, masks)) != sorted(words):
        raise DatasetError(f"dataset.mask: needs one column named after each of the actions {', '.join(words)}.")
    return sorted(masks, key=lambda column: words.index(word_of(column)))


def by_number(names: Sequence[str]) -> list[str]:
    """Sorts names that differ only in their numbers among themselves, so that `obs_2` comes before `obs_10`."""
    stems = [re.sub(r"\d+", "0", name) for name in names]
    alike: dict[str, list[str]] = {}
    for stem, name in zip(stems, names, strict=True):
        alike.setdefault(stem, []).append(name)
    ordered = {
        stem: iter(sorted(own, key=lambda name: list(map(int, re.findall(r"\d+", name)))))
        for stem, own in alike.items()
    }
    return [next(ordered[stem]) for stem in stems]


def later_names(names: Sequence[str], among: Sequence[str]) -> list[str]:
    """Returns the column with each one's next value, such as `next_obs_0` for `obs_0`, or none unless all have one."""
    later: dict[tuple[str, ...], list[str]] = {}
    for other in among:
        parts = parts_of(other)
        if _LATER.intersection(parts):
            later.setdefault(tuple(part for part in parts if part not in _LATER), []).append(other)
    found = [later.get(tuple(parts_of(name)), []) for name in names]
    if all(len(own) == 1 for own in found):
        return [own[0] for own in found]
    return []


def next_observations(names: Sequence[str], path: str) -> list[str]:
    """Returns the columns, among those that a pattern matches, that hold the observation after the action."""
    parts = {name: tuple(parts_of(name)) for name in names}
    known = set(parts.values())
    later = {}
    for name, own in parts.items():
        rest = tuple(part for part in own if part not in _LATER)
        is_bare = all(part.isdecimal() or part in PREFIXES["observation"] for part in rest)
        if rest != own and (rest in known or is_bare):
            later[name] = rest
    present = [name for name in names if name not in later]
    if later and set(later.values()) != {parts[name] for name in present}:
        raise DatasetError(
            f"dataset.observation: in {path}, '{next(iter(later))}' may be known only after the action. "
            "List the columns that are known before it by name."
        )
    return list(later)
