"""Turns columns of actions into the values that an env takes."""

from collections.abc import Sequence
from typing import Any

from gymnasium.spaces import Discrete

from reinforge.spaces.leaves import Array, Leaf, nest
from reinforge.spaces.spec import AgentSpec


def _rows(leaf: Leaf, column: Array) -> list[Any]:
    copy = column.astype(leaf.dtype)
    if type(leaf.space) is Discrete:
        return list(copy.flat)
    return [copy[row, ...] for row in range(len(copy))]


class ActionWriter:
    """Converts action columns, one array for each leaf, into an env's actions.

    It returns copies, since an env may change its action in place.
    """

    def __init__(self, spec: AgentSpec) -> None:
        self._space = spec.action_space
        self._leaves = spec.action_leaves

    def split(self, columns: Sequence[Array]) -> list[Any]:
        """Returns one member of the action space for each row."""
        if not self._leaves[0].path:
            return _rows(self._leaves[0], columns[0])
        names = [leaf.name for leaf in self._leaves]
        rows = zip(*map(_rows, self._leaves, columns), strict=True)
        return [nest(self._space, "action", dict(zip(names, row, strict=True)).__getitem__) for row in rows]

    def batch(self, columns: Sequence[Array]) -> Any:
        """Returns one member of the batched action space, for a vector env."""
        copies = {leaf.name: column.astype(leaf.dtype) for leaf, column in zip(self._leaves, columns, strict=True)}
        return nest(self._space, "action", copies.__getitem__)
