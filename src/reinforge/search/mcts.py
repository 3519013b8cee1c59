"""Monte Carlo tree search with random playouts (UCT, Kocsis and Szepesvári 2006), which needs no training."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import add
from typing import Any

from reinforge.envs.positions import Position
from reinforge.search.playouts import play_out
from reinforge.search.sandbox import Sandbox

# The weight of the bonus for rarely tried actions, as a share of the range of the returns.
_EXPLORATION = 1.0


@dataclass(slots=True)
class _Edge:
    index: int
    visits: int = 0
    total: float = 0.0
    """The sum of the mover's returns."""
    outcomes: dict[Any, list["_Edge"]] = field(default_factory=dict)
    """The actions of each position that has followed."""


def _to_try(edges: list[_Edge], spread: float) -> _Edge:
    visits = 0
    for edge in edges:
        if not edge.visits:
            return edge
        visits += edge.visits
    bonus = _EXPLORATION * (spread or 1) * math.sqrt(math.log(visits))
    return max(edges, key=lambda edge: edge.total / edge.visits + bonus / math.sqrt(edge.visits))


class MonteCarlo:
    """Chooses the action that the most of its playouts have begun with."""

    default_effort = 1000

    def __init__(self, sandbox: Sandbox, playouts: int) -> None:
        self._sandbox = sandbox
        self._playouts = playouts

    def __call__(self, roots: Sequence[Position]) -> list[int]:
        return [self._choose(root) for root in roots]

    def _edges(self, position: Position) -> list[_Edge]:
        edges = [_Edge(index) for index in self._sandbox.sight.legal(position)]
        random.shuffle(edges)
        return edges

    def _choose(self, root: Position) -> int:
        edges = self._edges(root)
        if len(edges) == 1:
            return edges[0].index
        low = math.inf
        high = -math.inf
        for _ in range(self._playouts):
            earned = self._simulate(root.copy(self._sandbox.chance), edges, max(high - low, 0))
            low = min(low, earned[root.mover])
            high = max(high, earned[root.mover])
        return max(edges, key=lambda edge: (edge.visits, edge.total)).index

    def _simulate(self, position: Position, edges: list[_Edge], spread: float) -> list[float]:
        """Goes down the tree to an action that is new, plays on at random, and returns what each seat earned."""
        sight = self._sandbox.sight
        path = []
        while True:
            edge = _to_try(edges, spread)
            mover = position.mover
            position.move(sight.actions[edge.index], self._sandbox.chance)
            path.append((edge, mover, position.rewards))
            if position.is_over or not edge.visits:
                break
            outcome = sight.key(position) if position.drew else None
            if outcome not in edge.outcomes:
                edge.outcomes[outcome] = self._edges(position)
            edges = edge.outcomes[outcome]
        earned = play_out(self._sandbox, position)
        for edge, mover, rewards in reversed(path):
            earned = list(map(add, earned, rewards))
            edge.visits += 1
            edge.total += earned[mover]
        return earned
