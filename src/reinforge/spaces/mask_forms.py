"""Takes apart an action mask, in whatever form an env gives it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import MultiDiscrete

from reinforge.spaces.leaves import Array, Space, children, choices, leaves
from reinforge.spaces.values import as_numbers
from reinforge.spaces.violation import SpaceViolation

_MEANING = "a 0 (illegal) or 1 (legal) for each action"


def element_counts(space: Space) -> list[int]:
    """Returns the number of values of each discrete element of the space."""
    counts: list[int] = []
    for leaf in leaves(space, "action"):
        found = choices(leaf.space)
        if found:
            counts += map(int, found[1].flat)
    return counts


def by_element(mask: Any, space: Space, earlier: tuple[int, ...] = ()) -> list[Array]:
    """Returns the mask of each discrete element. A part that is None or left out allows everything.

    An element's mask may have a leading axis for each earlier element. `earlier` has their numbers of values.
    """
    inner = children(space)
    counts = element_counts(space)
    if mask is None:
        return [np.ones(count) for count in counts]
    if isinstance(mask, Mapping):
        # JSON turns every key into text.
        by_text = {str(key): part for key, part in mask.items()}
        if inner is None or not set(by_text) <= set(map(str, inner)):
            raise SpaceViolation(f"the action mask has the keys {list(mask)}, but the action space is {space}")
        return _of_parts([by_text.get(str(key)) for key in inner], list(inner.values()), earlier)
    array = as_numbers(mask)
    if array is not None and array.size == sum(counts):
        return np.split(array.ravel(), np.cumsum(counts))[:-1]
    if array is not None and array.shape == (*earlier, *counts) and len(counts) == 1:
        return [array]
    if isinstance(mask, tuple | list) and len(counts) > 1 and not all(map(np.isscalar, mask)):
        if inner and len(inner) == len(mask):
            return _of_parts(list(mask), list(inner.values()), earlier)
        return _of_parts(list(mask), _branches(space, mask), earlier)
    if array is None:
        raise SpaceViolation(f"the action mask should hold {_MEANING}, but is {mask!r:.80}")
    problem = f"the action mask has {array.size} entries, but {space} needs {sum(counts)}: {_MEANING}"
    if earlier and len(counts) == 1:
        problem += f". To depend on the earlier parts, it needs the shape {(*earlier, *counts)}, not {array.shape}"
    raise SpaceViolation(problem)


def _of_parts(masks: list[Any], spaces: list[Space], earlier: tuple[int, ...]) -> list[Array]:
    found: list[Array] = []
    for mask, space in zip(masks, spaces, strict=True):
        found += by_element(mask, space, (*earlier, *(part.shape[-1] for part in found)))
    return found


def _branches(space: Space, mask: Any) -> list[Space]:
    """Splits the space into as many parts as the mask has: along its first axis, or else into its elements."""
    count = len(mask)
    counts = np.array(element_counts(space))
    if count != len(counts) and (count,) != tuple(space.shape or ())[:1]:
        raise SpaceViolation(f"the action mask has {count} branches, but {space} has {len(counts)}")
    return [MultiDiscrete(part) for part in counts.reshape(count, -1)]


def dependent_elements(mask: Any, space: Space) -> tuple[int, ...]:
    """Returns the elements whose mask depends on the earlier ones. A faulty mask is reported when it is read."""
    try:
        return tuple(index for index, element in enumerate(by_element(mask, space)) if element.ndim > 1)
    except SpaceViolation:
        return ()
