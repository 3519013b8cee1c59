"""Flattens Gymnasium spaces into named leaves."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from reinforge.core import limits
from reinforge.core.errors import SettingsError

Array = NDArray[Any]
Arrays = dict[str, Array]
Space = spaces.Space[Any]
Path = tuple[str | int, ...]

_SMALLEST_IMAGE_SIDE = 16
_BYTE = spaces.Discrete(255, dtype=np.uint8)
"""UTF-8 never uses the value 255."""


class Simplex(spaces.Box):
    """A space of actions that are fractions of a whole: non-negative, and summing to 1 along the last axis."""

    def __init__(self, shape: int | tuple[int, ...], dtype: Any = np.float32, seed: int | None = None) -> None:
        if isinstance(shape, int):
            shape = (shape,)
        super().__init__(0.0, 1.0, tuple(shape), dtype, seed)
        if not self.shape or self.shape[-1] < 2:
            raise SettingsError(f"a Simplex needs a last axis of 2 or more, but its shape is {self.shape}")

    def sample(self, mask: None = None, probability: None = None) -> Array:
        return self.np_random.dirichlet(np.ones(self.shape[-1]), self.shape[:-1]).astype(self.dtype)

    def contains(self, x: Any) -> bool:
        return super().contains(x) and bool(np.allclose(np.sum(x, axis=-1), 1, atol=1e-4))

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, Simplex) and super().__eq__(other)

    def __repr__(self) -> str:
        return f"Simplex({self.shape}, {self.dtype})"


@dataclass(frozen=True)
class Collection:
    """A varying number of items in an observation. An `option` is one alternative of a OneOf, and has 0 or 1."""

    kind: Literal["set", "nodes", "edges", "text", "option"]
    name: str
    exists: str | None
    """The leaf that is true for the items that are not padding, if there is one."""
    size: int | None = None
    """The number of items if the env pads them itself, or None if the leaves are ragged."""

    @property
    def is_ragged(self) -> bool:
        return self.size is None and self.kind != "option"

    @property
    def links(self) -> str:
        """The leaf that has the two nodes of each of a graph's edges."""
        return f"{self.name}/edge_links"


class Items(spaces.Space[Any]):
    """The space of a leaf that has one value for each item. `within` lists its collections, the outermost first."""

    def __init__(self, item: Space, within: tuple[Collection, ...], dtype: Any = None) -> None:
        self.item = item
        self.within = within
        self.axes = tuple(collection for collection in within if collection.kind != "option")
        # A ragged axis has no size. It shows as 2, so that examples of the leaf can be made from its shape.
        super().__init__((*(axis.size or 2 for axis in self.axes), *(item.shape or ())), dtype or item.dtype)

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, Items) and (self.item, self.within) == (other.item, other.within)

    def __repr__(self) -> str:
        within = " of ".join(collection.kind for collection in self.within)
        if self.within[-1].kind == "text":
            return within
        return f"{within} of {self.item!r}"


def item_space(space: Space) -> Space:
    """Returns the space of one item, or the space itself if it is no part of a collection."""
    if isinstance(space, Items):
        return space.item
    return space


def has_ragged_column(space: Space) -> bool:
    """Returns whether the rows of this leaf's column can hold different numbers of items."""
    return isinstance(space, Items) and any(collection.is_ragged for collection in space.within)


@dataclass(frozen=True)
class Leaf:
    """An array inside a nested space. Its name, like `observation/arm/0`, is its column in a table."""

    name: str
    path: Path
    space: Space
    whole: "Leaf | None" = None
    """The outermost Sequence, Graph, Text or OneOf that it is a part of. `path` then leads to that."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.space.shape or ())

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.space.dtype)


def children(space: Space) -> Mapping[Any, Space] | None:
    """Returns the parts of a Dict by key or of a Tuple by index, or None for any other space."""
    if isinstance(space, spaces.Dict):
        return space.spaces
    if isinstance(space, spaces.Tuple):
        return dict(enumerate(space.spaces))
    return None


def child_name(name: str, key: object) -> str:
    """Returns the name of a part, such as `observation/arm`. A slash in its key is escaped."""
    return f"{name}/{str(key).replace('%', '%25').replace('/', '%2F')}"


def is_text(space: Space) -> bool:
    return space.dtype is not None and np.dtype(space.dtype).kind == "U"


def varies(space: Space) -> bool:
    """Returns whether the space's members differ in size or kind."""
    return isinstance(space, spaces.Sequence | spaces.Graph | spaces.OneOf) or is_text(space)


def collections_in(space: Space, name: str) -> list[tuple[Collection, Space, str]]:
    """Returns the collections of a space that varies, each with the space and the name of its items."""
    if isinstance(space, spaces.Sequence):
        return [(Collection("set", name, f"{name}/exists"), space.feature_space, f"{name}/items")]
    if isinstance(space, spaces.Graph):
        edge: Space = spaces.Dict() if space.edge_space is None else space.edge_space
        return [
            (Collection("nodes", name, f"{name}/node_exists"), space.node_space, f"{name}/nodes"),
            (Collection("edges", name, f"{name}/edge_exists"), edge, f"{name}/edges"),
        ]
    if isinstance(space, spaces.OneOf):
        options = {f"{name}/{index}": option for index, option in enumerate(space.spaces)}
        return [(Collection("option", own, f"{own}/exists"), option, f"{own}/value") for own, option in options.items()]
    return [(Collection("text", name, None), _BYTE, f"{name}/bytes")]


def _leaves_of_items(whole: Leaf) -> list[Leaf]:
    found: dict[str, Items] = {}
    for collection, space, name in collections_in(whole.space, whole.name):
        for leaf in leaves(space, name):
            if isinstance(leaf.space, Items):
                inner = leaf.space.within
            else:
                inner = ()
            found[leaf.name] = Items(item_space(leaf.space), (collection, *inner), leaf.dtype)
        if collection.kind == "edges":
            found[collection.links] = Items(spaces.MultiDiscrete([limits.ITEMS["nodes"]] * 2), (collection,))
        if collection.exists:
            found[collection.exists] = Items(spaces.Discrete(2), (collection,), np.bool_)
    return [replace(whole, name=name, space=space, whole=whole) for name, space in found.items()]


def leaves(space: Space, name: str, path: Path = ()) -> list[Leaf]:
    """Returns the leaves in the space's own order."""
    inner = children(space)
    if inner is not None:
        return [leaf for key, child in inner.items() for leaf in leaves(child, child_name(name, key), (*path, key))]
    if isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        return [Leaf(name, path, space)]
    if (varies(space) and not name.startswith("action")) or (is_text(space) and name == "action"):
        return _leaves_of_items(Leaf(name, path, space))
    problem = (
        f"{name} is a {type(space).__name__} space, which is not supported. Express it with Gymnasium's Box, Discrete, "
        "MultiDiscrete or MultiBinary, in a wrapper."
    )
    if path and name.startswith("observation"):
        problem += " Or keep only the other keys: wrappers=[{name: FilterObservation, filter_keys: [KEY, ...]}]"
    raise SettingsError(problem)


def wholes(found: Iterable[Leaf]) -> list[Leaf]:
    """Returns the leaves, but with each Sequence, Graph, Text and OneOf in one piece."""
    outermost = (leaf.whole or leaf for leaf in found)
    return list({leaf.name: leaf for leaf in outermost}.values())


def empty_column(space: Space, rows: int) -> Array:
    """Returns an uninitialised column for a leaf: [rows, *shape], or [rows] of objects if it is ragged."""
    if has_ragged_column(space):
        return np.empty(rows, object)
    return np.empty((rows, *(space.shape or ())), space.dtype)


def concatenate(blocks: Sequence[Arrays]) -> Arrays:
    """Joins blocks with the same columns [rows, ...] along their rows. The result is always a copy."""
    return {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}


def nest(space: Space, name: str, value_of: Callable[[str], Any]) -> Any:
    """Builds dicts and tuples shaped like the space, holding each leaf's value. This is the inverse of `leaves`."""
    inner = children(space)
    if inner is None:
        return value_of(name)
    values = {key: nest(child, child_name(name, key), value_of) for key, child in inner.items()}
    if isinstance(space, spaces.Dict):
        return values
    return tuple(values.values())


def replaced(space: Space, name: str, replacements: Mapping[str, Space]) -> Space:
    """Returns the space with some of its leaves replaced."""
    inner = children(space)
    if inner is None:
        return replacements.get(name, space)
    parts = [(key, replaced(child, child_name(name, key), replacements)) for key, child in inner.items()]
    if isinstance(space, spaces.Dict):
        return spaces.Dict(parts)
    return spaces.Tuple(child for _, child in parts)


def rebuild(space: Space, name: str, replacements: Mapping[str, Space]) -> Space | None:
    """Returns the space with its leaves replaced and its keys sorted. Leaves without a replacement are left out."""
    inner = children(space)
    if inner is None:
        return replacements.get(name)
    rebuilt = {key: rebuild(child, child_name(name, key), replacements) for key, child in inner.items()}
    kept = {key: child for key, child in rebuilt.items() if child is not None}
    if not kept:
        return None
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(kept.values())
    return spaces.Dict(sorted(kept.items(), key=lambda item: str(item[0])))


def choices(space: Space) -> tuple[Array, Array] | None:
    """Returns the lowest value and the number of values of each element of a discrete leaf, or None for a Box."""
    if isinstance(space, spaces.Discrete):
        return np.array(space.start, np.int64), np.array(space.n, np.int64)
    if isinstance(space, spaces.MultiDiscrete):
        return space.start.astype(np.int64), space.nvec.astype(np.int64)
    if isinstance(space, spaces.MultiBinary):
        return np.zeros(space.shape, np.int64), np.full(space.shape, 2, np.int64)
    return None


def holds_pixels(space: Space) -> bool:
    """Returns whether a leaf is a Box of uint8 from 0 to 255."""
    if not isinstance(space, spaces.Box) or space.dtype != np.uint8:
        return False
    return bool((space.low == 0).all() and (space.high == 255).all())


def is_image(space: Space) -> bool:
    """Returns whether a leaf has pixel values and two long sides.

    A smaller one is a grid, whose values may be codes.
    """
    return holds_pixels(space) and sum(side >= _SMALLEST_IMAGE_SIDE for side in space.shape or ()) >= 2
