"""Gumbel search in many games at once. The new positions of one simulation in all of them are judged together."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from reinforge.envs.positions import Position
from reinforge.search.sandbox import Sandbox
from reinforge.search.tree import Trees
from reinforge.spaces.leaves import Array


class Judge(Protocol):
    """What guides a search."""

    gamma: float
    """The discount for one round, in which each seat moves once."""

    def __call__(self, positions: Sequence[Position]) -> tuple[Array, Array]:
        """Returns the log-probabilities [positions, actions] and the values [positions, seats]."""

    def in_units(self, rewards: Array) -> Array:
        """Returns the env's rewards in the units of the values."""


class Found(NamedTuple):
    """The result of a search in each position."""

    actions: Array
    """The index of the action to take."""
    scores: Array
    """The logits [positions, actions] of the improved policy."""
    values: Array
    """The value [positions, seats] of that action."""


def softmax(scores: Array) -> Array:
    """Returns the probabilities along the last axis."""
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    probabilities: Array = weights / weights.sum(-1, keepdims=True)
    return probabilities


def search(
    sandbox: Sandbox, judge: Judge, roots: Sequence[Position], simulations: int, temperature: float, seed: int
) -> Found:
    """Searches from each position. With a `temperature` of 1, the actions are samples of the improved policy."""
    return sandbox.run(partial(_search, sandbox, judge, simulations, temperature), roots, seed)


def _search(sandbox: Sandbox, judge: Judge, simulations: int, temperature: float, roots: Sequence[Position]) -> Found:
    forest = _Forest(sandbox, judge, roots, simulations)
    trees = forest.trees
    gumbel = temperature * sandbox.chance.generator.gumbel(size=trees.root_scores.shape)
    for wanted_visits in trees.plan():
        trees.start(gumbel, wanted_visits)
        forest.reach_leaves()
        trees.back_up()
    trees.start(gumbel, trees.visits[:, 0].max(1).astype(np.int64))
    return Found(trees.action, trees.root_scores.copy(), trees.values_of(trees.action))


class _Forest:
    """The trees, with the position of each node."""

    def __init__(self, sandbox: Sandbox, judge: Judge, roots: Sequence[Position], simulations: int) -> None:
        self._sight = sandbox.sight
        self._chance = sandbox.chance
        self._judge = judge
        seats = roots[0].seats
        self.trees = Trees(len(roots), simulations, len(self._sight.actions), seats, judge.gamma ** (1 / seats))
        self._after_each = type(roots[0]).after_each
        self._positions = [[root] for root in roots]
        self._outcomes: dict[Any, int] = {}
        """The node of each outcome of chance, by its tree, parent, action and look."""
        self._all = np.arange(len(roots))
        self.trees.mover[:, 0] = [root.mover for root in roots]
        self.trees.judge(self._all, *judge(roots))

    def reach_leaves(self) -> None:
        """Takes each tree down to an end or to a new node, and has the new ones judged."""
        trees = self.trees
        new: list[int] = []
        waiting = trees.descend(self._all)
        while len(waiting):
            is_new = self._move(waiting)
            new += waiting[is_new].tolist()
            waiting = trees.descend(waiting[~is_new])
        alive = [tree for tree in new if not self._positions[tree][-1].terminated]
        if alive:
            trees.judge(np.array(alive), *self._judge([self._positions[tree][-1] for tree in alive]))

    def _move(self, moving: Array) -> Array:
        """Makes the chosen move in these trees, and returns which of them have come to a new node.

        A move that depends on chance is made again at each visit, so its value is the mean over its outcomes.
        """
        trees = self.trees
        parents = trees.node[moving]
        actions = trees.action[moving]
        edges = list(zip(moving.tolist(), parents.tolist(), actions.tolist(), strict=True))
        following = self._after_each(
            [self._positions[tree][parent] for tree, parent, _ in edges],
            [self._sight.actions[action] for _, _, action in edges],
            self._chance,
        )
        reached = []
        is_new = []
        for edge, position in zip(edges, following, strict=True):
            known = self._positions[edge[0]]
            node = len(known)
            if position.drew:
                node = self._outcomes.setdefault((edge, self._sight.key(position)), node)
            reached.append(node)
            is_new.append(node == len(known))
            if node == len(known):
                known.append(position)
        place = moving, np.array(reached)
        trees.parent[place] = parents
        trees.led_by[place] = actions
        trees.mover[place] = [position.mover for position in following]
        trees.is_end[place] = [position.is_over for position in following]
        trees.reward[place] = self._judge.in_units(np.array([position.rewards for position in following]))
        trees.child[moving, parents, actions] = np.where([position.drew for position in following], 0, reached)
        trees.node[moving] = reached
        trees.action[moving] = -1
        return np.array(is_new)
