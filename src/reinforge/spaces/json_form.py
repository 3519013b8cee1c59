"""Converts spaces to and from JSON."""

import string
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from reinforge.core import limits
from reinforge.spaces.leaves import Array, Simplex, Space, choices, is_text


def any_text() -> spaces.Text:
    """Returns the space that stands for text of which nothing is declared, such as MiniGrid's missions."""
    return spaces.Text(limits.ITEMS["text"], min_length=0, charset=string.printable)


def _bound_to_json(bound: Array) -> Any:
    if bound.size and (bound == bound.flat[0]).all():
        values = bound.flat[0]
    else:
        values = bound
    # JSON has no infinity, so floats are written as text.
    if bound.dtype.kind == "f":
        return np.asarray(values, np.float64).astype(str).tolist()
    return values.tolist()


def _key_to_json(key: Any) -> Any:
    return key.item() if isinstance(key, np.generic) else key


def _key_from_json(key: Any) -> Any:
    return tuple(map(_key_from_json, key)) if isinstance(key, list) else key


def space_to_json(space: Space) -> dict[str, Any]:
    """Returns a space as plain values, from which `space_from_json` builds it again."""
    if isinstance(space, spaces.Dict):
        items = [[_key_to_json(key), space_to_json(child)] for key, child in space.spaces.items()]
        return {"type": "Dict", "items": items}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "items": [space_to_json(child) for child in space.spaces]}
    if isinstance(space, spaces.OneOf):
        return {"type": "OneOf", "items": [space_to_json(child) for child in space.spaces]}
    if isinstance(space, spaces.Sequence):
        return {"type": "Sequence", "item": space_to_json(space.feature_space), "stack": space.stack}
    if isinstance(space, spaces.Graph):
        if space.edge_space is None:
            edge = None
        else:
            edge = space_to_json(space.edge_space)
        return {"type": "Graph", "node": space_to_json(space.node_space), "edge": edge}
    if is_text(space):
        if isinstance(space, spaces.Text):
            own = space
        else:
            own = any_text()
        return {"type": "Text", "min_length": own.min_length, "max_length": own.max_length, "charset": own.characters}
    array = {"shape": [int(side) for side in space.shape or ()], "dtype": np.dtype(space.dtype).name}
    if isinstance(space, Simplex):
        return {"type": "Simplex", **array}
    if isinstance(space, spaces.Box):
        return {"type": "Box", **array, "low": _bound_to_json(space.low), "high": _bound_to_json(space.high)}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", **array}
    start, count = np.stack(choices(space) or ())
    if isinstance(space, spaces.Discrete):
        kind = "Discrete"
    else:
        kind = "MultiDiscrete"
    return {"type": kind, **array, "start": start.tolist(), "n": count.tolist()}


def space_from_json(stored: Mapping[str, Any]) -> Space:
    """Builds the space that `space_to_json` described."""
    match stored["type"]:
        case "Dict":
            return spaces.Dict([(_key_from_json(key), space_from_json(child)) for key, child in stored["items"]])
        case "Tuple":
            return spaces.Tuple(map(space_from_json, stored["items"]))
        case "OneOf":
            return spaces.OneOf(list(map(space_from_json, stored["items"])))
        case "Sequence":
            return spaces.Sequence(space_from_json(stored["item"]), stack=stored["stack"])
        case "Graph":
            edge = space_from_json(stored["edge"]) if stored["edge"] else None
            return spaces.Graph(space_from_json(stored["node"]), edge)
        case "Text":
            return spaces.Text(stored["max_length"], min_length=stored["min_length"], charset=stored["charset"])
        case "Simplex":
            return Simplex(tuple(stored["shape"]), stored["dtype"])
        case "Box":
            low = np.full(stored["shape"], np.array(stored["low"], stored["dtype"]))
            high = np.full(stored["shape"], np.array(stored["high"], stored["dtype"]))
            return spaces.Box(low, high, tuple(stored["shape"]), stored["dtype"])
        case "MultiBinary":
            if len(stored["shape"]) == 1:
                return spaces.MultiBinary(stored["shape"][0])
            return spaces.MultiBinary(stored["shape"])
        case "Discrete":
            return spaces.Discrete(stored["n"], start=stored["start"], dtype=stored["dtype"])
        case _:
            return spaces.MultiDiscrete(stored["n"], stored["dtype"], start=stored["start"])
