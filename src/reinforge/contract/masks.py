"""Action masks, in whatever form an env gives them, as flat boolean rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from reinforge.contract.spec import AgentSpec, Breach
from reinforge.spaces import Array, Space, children, choices, leaves


def _counts(space: Space) -> list[int]:
    """The number of values of each discrete element."""
    return [int(n) for leaf in leaves(space, "action") if (found := choices(leaf.space)) for n in found[1].flat]


def _flatten(mask: Any, space: Space | None) -> Array:
    """Joins masks given per key or per branch. A part that is None or left out allows everything."""
    inner = None if space is None else children(space)
    if mask is None and space is not None:
        return np.ones(sum(_counts(space)))
    if isinstance(mask, Mapping):
        if inner is None or not set(mask) <= set(inner):
            raise Breach(f"the action mask has the keys {list(mask)}, but the action space is {space}")
        return np.concatenate([_flatten(mask.get(key), child) for key, child in inner.items()])
    if isinstance(mask, tuple | list) and not all(map(np.isscalar, mask)):
        spaces = inner.values() if inner is not None and len(inner) == len(mask) else [None] * len(mask)
        return np.concatenate([_flatten(part, child) for part, child in zip(mask, spaces, strict=True)])
    return np.ravel(mask)


class MaskReader:
    def __init__(self, spec: AgentSpec) -> None:
        self._space = spec.action_space
        self.size = spec.mask_size
        self._counts = np.array(_counts(self._space))
        self._starts = np.cumsum(self._counts) - self._counts

    def read(self, mask: Any) -> Array:
        flat = mask.ravel() if isinstance(mask, np.ndarray) else _flatten(mask, self._space)
        if flat.size != self.size:
            raise Breach(f"the action mask has {flat.size} entries, but {self._space} needs {self.size}")
        if flat.dtype == np.bool_:
            return flat
        allowed: Array = flat == 1
        if flat.dtype.kind not in "iuf" or np.count_nonzero(flat) != np.count_nonzero(allowed):
            raise Breach(f"the action mask should hold only 0 (illegal) and 1 (legal), but is {flat}")
        return allowed

    def check(self, masks: Array, final: bool) -> None:
        """Every element needs a legal value. A final row is never acted on, so there a gap is filled instead."""
        usable = np.logical_or.reduceat(masks, self._starts, axis=1)
        if usable.all():
            return
        if not final:
            row, element = np.argwhere(~usable)[0]
            where = f" for element {element} of the action" if len(self._counts) > 1 else ""
            raise Breach(f"the action mask allows nothing{where}, yet the episode goes on", int(row))
        masks |= np.repeat(~usable, self._counts, axis=1)
