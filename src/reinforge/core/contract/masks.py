"""Converts action masks, in whatever form an env gives them, into flat boolean rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import MultiDiscrete

from reinforge.core.contract.spec import AgentSpec, SpaceViolation
from reinforge.core.contract.values import as_numbers
from reinforge.core.spaces import Array, Space, children, choices, leaves

_MEANING = "a 0 (illegal) or 1 (legal) for each action"


def _counts(space: Space) -> list[int]:
    """Returns the number of values of each discrete element of the space."""
    return [int(n) for leaf in leaves(space, "action") if (found := choices(leaf.space)) for n in found[1].flat]


def _flatten(mask: Any, space: Space) -> Array:
    """Joins masks given per key or per branch. A part that is None or left out allows everything."""
    inner, counts = children(space), _counts(space)
    if mask is None:
        return np.ones(sum(counts))
    if isinstance(mask, Mapping):
        if inner is None or not set(mask) <= set(inner):
            raise SpaceViolation(f"the action mask has the keys {list(mask)}, but the action space is {space}")
        return np.concatenate([_flatten(mask.get(key), child) for key, child in inner.items()])
    flat = as_numbers(mask)
    if flat is not None and flat.size == sum(counts):
        return flat.ravel()
    if isinstance(mask, tuple | list) and not all(map(np.isscalar, mask)):
        branches = (
            list(inner.values()) if inner is not None and len(inner) == len(mask) else _branches(space, len(mask))
        )
        return np.concatenate([_flatten(part, child) for part, child in zip(mask, branches, strict=True)])
    if flat is None:
        raise SpaceViolation(f"the action mask should hold {_MEANING}, but is {mask!r:.80}")
    raise SpaceViolation(f"the action mask has {flat.size} entries, but {space} needs {sum(counts)}: {_MEANING}")


def _branches(space: Space, count: int) -> list[Space]:
    """Splits the space into `count` parts: along its first axis, or else into its elements."""
    counts = np.array(_counts(space))
    if count != len(counts) and (count,) != tuple(space.shape or ())[:1]:
        raise SpaceViolation(f"the action mask has {count} branches, but {space} has {len(counts)}")
    return [MultiDiscrete(part) for part in counts.reshape(count, -1)]


class MaskReader:
    """Flattens and checks the action masks of one agent group."""

    def __init__(self, spec: AgentSpec) -> None:
        self._space = spec.action_space
        self.size = spec.mask_size
        self._counts = np.array(_counts(self._space))
        self._starts = np.cumsum(self._counts) - self._counts

    def read(self, mask: Any) -> Array:
        tidy = type(mask) is np.ndarray and mask.size == self.size and mask.dtype.kind != "O"
        flat = mask.ravel() if tidy else _flatten(mask, self._space)
        if flat.dtype == np.bool_:
            return flat
        allowed: Array = flat == 1
        if flat.dtype.kind not in "iuf" or np.count_nonzero(flat) != np.count_nonzero(allowed):
            raise SpaceViolation(f"the action mask should hold only 0 (illegal) and 1 (legal), but is {flat}")
        return allowed

    def check(self, masks: Array) -> None:
        """Raises unless every element of the action has a legal value in every row."""
        usable = np.logical_or.reduceat(masks, self._starts, axis=1)
        if not usable.all():
            row, element = np.argwhere(~usable)[0]
            where = f" for element {element} of the action" if len(self._counts) > 1 else ""
            raise SpaceViolation(f"the action mask allows nothing{where}, yet the episode goes on", int(row))

    def filled(self, masks: Array) -> Array:
        """Returns the masks with all values allowed for any element that has none. It is meant for final rows only."""
        empty = ~np.logical_or.reduceat(masks, self._starts, axis=1)
        filled: Array = masks | np.repeat(empty, self._counts, axis=1)
        return filled
