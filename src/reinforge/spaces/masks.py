"""Converts action masks, in whatever form an env gives them, into flat boolean rows."""

import math
from typing import Any

import numpy as np

from reinforge.spaces.leaves import Array
from reinforge.spaces.mask_forms import by_element
from reinforge.spaces.spec import AgentSpec
from reinforge.spaces.values import as_numbers
from reinforge.spaces.violation import SpaceViolation


class MaskReader:
    """Flattens and checks the action masks of one agent group."""

    def __init__(self, spec: AgentSpec) -> None:
        self._space = spec.action_space
        self._shapes = spec.mask_shapes
        self._dependent = spec.dependent_masks
        self.size = spec.mask_size
        # A dependent mask has one list of values for each combination of the earlier elements.
        self._counts = np.array([shape[-1] for shape in self._shapes for _ in range(math.prod(shape[:-1]))])
        self._starts = np.cumsum(self._counts) - self._counts

    def _flatten(self, mask: Any) -> Array:
        if self._dependent:
            flat = as_numbers(mask)
            if flat is not None and flat.shape == (self.size,):
                return flat
        parts = list(zip(by_element(mask, self._space), self._shapes, strict=True))
        if any(part.ndim > len(shape) for part, shape in parts):
            raise SpaceViolation(
                "the action mask depends on earlier parts of the action, but the first mask did not. "
                "Give it the same shape from the first reset on"
            )
        return np.concatenate([np.broadcast_to(part, shape).ravel() for part, shape in parts])

    def read(self, mask: Any) -> Array:
        """Returns one mask as a boolean row [size]."""
        tidy = type(mask) is np.ndarray and mask.size == self.size and mask.dtype.kind != "O"
        flat: Array
        if tidy:
            flat = mask.ravel()
        else:
            flat = self._flatten(mask)
        if flat.dtype == np.bool_:
            return flat
        allowed: Array = flat == 1
        if flat.dtype.kind not in "iuf" or np.count_nonzero(flat) != np.count_nonzero(allowed):
            raise SpaceViolation(f"the action mask should hold only 0 (illegal) and 1 (legal), but is {flat}")
        return allowed

    def check(self, masks: Array) -> None:
        """Raises unless every element of the action has a legal value in every row."""
        usable = np.logical_or.reduceat(masks, self._starts, axis=1)
        if usable.all():
            return
        # Only the combinations that the earlier elements allow need a legal value.
        reachable = np.ones(len(masks), np.bool_)
        parts = self.split(masks)
        for element, part in enumerate(parts):
            is_stuck = ~part.any(-1)
            if element in self._dependent:
                is_stuck = is_stuck & reachable
            if is_stuck.any():
                row, *earlier = np.argwhere(is_stuck)[0].tolist()
                where = ""
                advice = ""
                if len(parts) > 1:
                    where = f" for element {element} of the action"
                if earlier:
                    where += f" after the legal choices {earlier}"
                    advice = ". If those choices cannot be made, mask them too"
                raise SpaceViolation(f"the action mask allows nothing{where}, yet the episode goes on{advice}", row)
            if element < max(self._dependent, default=0):
                if element in self._dependent:
                    own = part
                else:
                    own = np.expand_dims(part, tuple(range(1, element + 1)))
                reachable = reachable[..., None] & own

    def split(self, masks: Array) -> list[Array]:
        """Returns each element's part of flat masks [rows, size], in its own shape."""
        parts = np.split(masks, np.cumsum(list(map(math.prod, self._shapes)))[:-1], axis=1)
        return [part.reshape(-1, *shape) for part, shape in zip(parts, self._shapes, strict=True)]

    def filled(self, masks: Array) -> Array:
        """Returns the masks with all values allowed for any element that has none. It is meant for final rows only."""
        empty = ~np.logical_or.reduceat(masks, self._starts, axis=1)
        filled: Array = masks | np.repeat(empty, self._counts, axis=1)
        return filled
