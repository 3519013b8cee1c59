"""Orders a table's columns by matching their names to a space's keys, or to the columns a policy learned from."""

import math
import re
from collections.abc import Sequence
from logging import WARNING

from reinforge.core.contract.columns import Column
from reinforge.core.contract.keys import PREFIXES, in_key_order, misplaced, parts_of
from reinforge.core.errors import DatasetError
from reinforge.core.spaces import Leaf
from reinforge.data.datasets.disk import Tell


def same_name(name: str, among: Sequence[str]) -> str | None:
    """Returns the name if it is there, or else the only one that differs just in case and punctuation, or None."""
    alike = [name] if name in among else [it for it in among if parts_of(it) == parts_of(name) != []]
    return alike[0] if len(alike) == 1 else None


def by_keys(columns: list[Column], leaves: Sequence[Leaf], setting: str, tell: Tell) -> list[Column]:
    """Returns the columns in the order in which they fill the leaves of the env's space."""
    sizes = [math.prod(leaf.shape) for leaf in leaves]
    if (total := sum(it.size for it in columns)) != sum(sizes):
        raise DatasetError(f"dataset.{setting}: gives {total} values a row, but the env's space has {sum(sizes)}.")
    if not any(isinstance(key, str) for leaf in leaves for key in leaf.path):
        return columns
    if ordered := in_key_order(columns, leaves, setting):
        return ordered
    keys = ", ".join(f"{leaf.name.partition('/')[2]} ({size})" for leaf, size in zip(leaves, sizes, strict=True))
    # A name like `obs_0` is too generic to count as misplaced, even if a key is called `obs`.
    if wrong := [
        name for name, it in misplaced(columns, leaves, setting).items() if it.path[-1] not in PREFIXES[setting]
    ]:
        raise DatasetError(
            f"dataset.{setting}: the column '{wrong[0]}' is named after one key, but stands in the place of another. "
            f"Name every column after its key, or list them in this order, with these numbers of values: {keys}."
        )
    if len(leaves) > 1:
        problem = f"dataset.{setting}: not all columns are named after the env's keys"
        tell(WARNING, f"{problem}, so {', '.join(it.name for it in columns)} fill, in this order: {keys}.")
    return columns


def as_before(names: list[str], before: Sequence[Column], setting: str, tell: Tell) -> list[str]:
    """Returns the names in the order of the columns that a policy learned from."""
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
    """Sorts the columns of an action mask, such as `can_heat` and `can_idle`, into the order of the action's words."""

    def word_of(column: Column) -> str:
        padded = f" {' '.join(parts_of(column.name))} "
        return max((it for it in words if f" {' '.join(parts_of(it))} " in padded), key=len, default="")

    if sorted(map(word_of, masks)) != sorted(words):
        raise DatasetError(f"dataset.mask: needs one column named after each of the actions {', '.join(words)}.")
    return sorted(masks, key=lambda it: words.index(word_of(it)))


def warn_if_misnumbered(names: Sequence[str], setting: str, tell: Tell) -> None:
    """Warns if numbered columns are out of order, as when `obs_10` comes before `obs_2`.

    The columns that a pattern matches keep the order that they have in the file.
    """
    numbered = [re.fullmatch(r"(\D*)(\d+)\D*", name) for name in names]
    if all(numbered) and len({it[1] for it in numbered if it}) == 1:
        numbers = [int(it[2]) for it in numbered if it]
        if numbers != sorted(numbers):
            problem = f"dataset.{setting}: the columns keep the file's order, {', '.join(names)}"
            tell(WARNING, f"{problem}, which is not that of their numbers. List them to choose the order.")
