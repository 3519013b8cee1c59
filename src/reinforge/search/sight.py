"""Reads positions as their mover sees them."""

from collections.abc import Sequence

import numpy as np
from gymnasium.spaces import Discrete

from reinforge.envs.positions import Position, Unsearchable
from reinforge.spaces import ActionWriter, AgentSpec, ObservationReader
from reinforge.spaces.leaves import Array, Arrays, Collection, Leaf
from reinforge.spaces.ragged import flattened, is_ragged


def _flat(column: Array) -> Array:
    while is_ragged(column):
        column = flattened(column)[1]
    return column.ravel()


class Sight:
    """Knows the agents' spaces. Search calls an action by its index, which counts from 0."""

    def __init__(self, agent: AgentSpec, seen: Sequence[Leaf] | None = None, items: Collection | None = None) -> None:
        """`seen` has the leaves that the player gets, and `items` what its action points at."""
        space = agent.action_space
        if not isinstance(space, Discrete):
            raise Unsearchable(f"search needs a Discrete action, but this one is {space}.")
        self._reader = ObservationReader(agent, seen)
        self._items = items
        self.in_space = space.start + np.arange(space.n)
        """The number that each index has in the action space."""
        self.actions = ActionWriter(agent).split([self.in_space])
        """The env's action for each index."""

    def columns(self, positions: Sequence[Position]) -> Arrays:
        """Returns the checked observations and masks of positions that have not terminated."""
        columns = self._reader.allocate(len(positions))
        is_any_cut_short = False
        for row, position in enumerate(positions):
            self._reader.write(columns, row, *position.seen(), position.truncated)
            is_any_cut_short |= position.truncated
        if is_any_cut_short and "mask" in columns:
            columns["mask"][[position.truncated for position in positions]] = True
        self._reader.check(columns)
        return columns

    def numbers(self, position: Position) -> Array:
        """Returns all that the mover sees as one vector. After a termination it is empty."""
        if position.terminated:
            return np.zeros(0)
        columns = self.columns([position])
        return np.concatenate(list(map(_flat, columns.values())), dtype=np.float64)

    def key(self, position: Position) -> tuple[int, bool, bytes]:
        """Returns a value that is equal for positions that look the same to the same mover."""
        return position.mover, position.truncated, self.numbers(position).tobytes()

    def legal(self, position: Position) -> list[int]:
        """Returns the indices of the actions that the mover may take."""
        known = position.legal_actions()
        if known is not None:
            return known
        columns = self.columns([position])
        is_legal = np.ones(len(self.actions), np.bool_)
        if "mask" in columns:
            is_legal = columns["mask"][0]
        indices = is_legal.nonzero()[0]
        if self._items and self._items.exists:
            indices = np.intersect1d(indices, columns[self._items.exists][0].nonzero()[0])
        legal: list[int] = indices.tolist()
        return legal
