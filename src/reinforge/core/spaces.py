"""Flattens Gymnasium spaces into named leaves, and converts them to and from JSON."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from reinforge.core.errors import SettingsError

Array = NDArray[Any]
Arrays = dict[str, Array]
Space = spaces.Space[Any]
Path = tuple[str | int, ...]

_ADVICE = {
    spaces.Text: "Encode the text as a Box of token ids",
    spaces.Sequence: "Pad it to a Box of fixed length, with a MultiBinary that marks the real items",
    spaces.Graph: "Pad the nodes and edges to Boxes of fixed size",
    spaces.OneOf: "Use a Dict with a Discrete for the choice and one entry for each alternative",
}
_SMALLEST_IMAGE_SIDE = 16


class Simplex(spaces.Box):
    """A space of actions that are fractions of a whole: non-negative, and summing to 1 along the last axis."""

    def __init__(self, shape: int | tuple[int, ...], dtype: Any = np.float32, seed: int | None = None) -> None:
        super().__init__(0.0, 1.0, (shape,) if isinstance(shape, int) else tuple(shape), dtype, seed)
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
class Leaf:
    """An array inside a nested space. Its name, like `observation/arm/0`, is its column in a table."""

    name: str
    path: Path
    space: Space

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.space.shape or ())

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.space.dtype)


def children(space: Space) -> Mapping[Any, Space] | None:
    if isinstance(space, spaces.Dict):
        return space.spaces
    return dict(enumerate(space.spaces)) if isinstance(space, spaces.Tuple) else None


def child_name(name: str, key: object) -> str:
    return f"{name}/{str(key).replace('%', '%25').replace('/', '%2F')}"


def leaves(space: Space, name: str, path: Path = ()) -> list[Leaf]:
    """Returns the leaves in the space's own order. It raises for a space that has no fixed shape."""
    if (inner := children(space)) is not None:
        return [leaf for key, child in inner.items() for leaf in leaves(child, child_name(name, key), (*path, key))]
    if not isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        advice = _ADVICE.get(type(space), "Express it with Gymnasium's Box, Discrete, MultiDiscrete or MultiBinary")
        problem = f"{name} is a {type(space).__name__} space, which is not supported. {advice}, in a wrapper."
        if path and name.startswith("observation"):
            problem += " Or keep only the other keys: wrappers=[{name: FilterObservation, filter_keys: [KEY, ...]}]"
        raise SettingsError(problem)
    return [Leaf(name, path, space)]


def nest(space: Space, name: str, value_of: Callable[[str], Any]) -> Any:
    """Builds dicts and tuples shaped like the space, holding each leaf's value. This is the inverse of `leaves`."""
    if (inner := children(space)) is None:
        return value_of(name)
    values = {key: nest(child, child_name(name, key), value_of) for key, child in inner.items()}
    return values if isinstance(space, spaces.Dict) else tuple(values.values())


def rebuild(space: Space, name: str, replacements: Mapping[str, Space]) -> Space | None:
    """Returns the space with its leaves replaced and its keys sorted. Leaves without a replacement are left out."""
    if (inner := children(space)) is None:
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
    if not isinstance(space, spaces.Box) or space.dtype != np.uint8:
        return False
    return bool((space.low == 0).all() and (space.high == 255).all())


def is_image(space: Space) -> bool:
    """Returns whether a leaf has pixel values and two long sides.

    A smaller one is a grid, whose values may be codes.
    """
    return holds_pixels(space) and sum(side >= _SMALLEST_IMAGE_SIDE for side in space.shape or ()) >= 2


def _bound_to_json(bound: Array) -> Any:
    values = bound.flat[0] if bound.size and (bound == bound.flat[0]).all() else bound
    # JSON has no infinity, so floats are written as text.
    return np.asarray(values, np.float64).astype(str).tolist() if bound.dtype.kind == "f" else values.tolist()


def space_to_json(space: Space) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "items": [[key, space_to_json(child)] for key, child in space.spaces.items()]}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "items": [space_to_json(child) for child in space.spaces]}
    array = {"shape": [int(side) for side in space.shape or ()], "dtype": np.dtype(space.dtype).name}
    if isinstance(space, Simplex):
        return {"type": "Simplex", **array}
    if isinstance(space, spaces.Box):
        return {"type": "Box", **array, "low": _bound_to_json(space.low), "high": _bound_to_json(space.high)}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", **array}
    start, count = np.stack(choices(space) or ())
    kind = "Discrete" if isinstance(space, spaces.Discrete) else "MultiDiscrete"
    return {"type": kind, **array, "start": start.tolist(), "n": count.tolist()}


def space_from_json(stored: Mapping[str, Any]) -> Space:
    match stored["type"]:
        case "Dict":
            return spaces.Dict([(key, space_from_json(child)) for key, child in stored["items"]])
        case "Tuple":
            return spaces.Tuple(map(space_from_json, stored["items"]))
        case "Simplex":
            return Simplex(tuple(stored["shape"]), stored["dtype"])
        case "Box":
            low, high = (np.full(stored["shape"], np.array(stored[end], stored["dtype"])) for end in ("low", "high"))
            return spaces.Box(low, high, tuple(stored["shape"]), stored["dtype"])
        case "MultiBinary":
            return spaces.MultiBinary(stored["shape"][0] if len(stored["shape"]) == 1 else stored["shape"])
        case "Discrete":
            return spaces.Discrete(stored["n"], start=stored["start"], dtype=stored["dtype"])
        case _:
            return spaces.MultiDiscrete(stored["n"], stored["dtype"], start=stored["start"])
