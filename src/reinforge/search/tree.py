"""The trees of Gumbel search (Danihelka et al. 2022), as arrays with one tree for each game.

Each node has a value for every seat, and its mover chooses by its own. So extra turns, partners and any number of
players need no special case.
"""

import math
from functools import lru_cache
from math import exp

import numpy as np

from reinforge.capture.loops import compiled
from reinforge.policy.networks.distributions import ILLEGAL
from reinforge.spaces.leaves import Array

_LEAST_LEGAL = ILLEGAL / 2
_MOST_CONSIDERED = 16
# An action's score is its logit plus its value, from 0 to 1 within the node, times (50 + the most visits) / 10.
_VISITS_AT_START = 50.0
_VALUE_SCALE = 0.1
# Differences below this share of the whole tree's range are not stretched. They would be noise in a level position,
# and an action without a visit would trail by the full scale however near it is, and never get one.
_LEAST_RANGE = 0.4
# Sequential halving visits the root's actions whatever their scores.
_LEAST_RANGE_AT_ROOT = 0.1


@lru_cache(256)
def halving(considered: int, simulations: int) -> Array:
    """Returns for each simulation how many visits the root's action has had that it goes to.

    This is sequential halving: in each phase, the better half of the actions get the same number of further visits.
    """
    phases = max(math.ceil(math.log2(considered)), 1)
    counts: list[int] = []
    visits = 0
    while len(counts) < simulations:
        for _ in range(max(simulations // (phases * considered), 1)):
            counts += [visits] * considered
            visits += 1
        if considered > 2:
            considered = max(considered // 2, 2)
    return np.array(counts[:simulations])


@compiled
def _choose_at_root(score: Array, visits: Array, gumbel: Array, wanted_visits: Array, action: Array) -> None:
    for tree in range(len(action)):
        best = _LEAST_LEGAL
        for choice in range(score.shape[2]):
            own = score[tree, 0, choice] + gumbel[tree, choice]
            if visits[tree, 0, choice] == wanted_visits[tree] and own > best:
                best = own
                action[tree] = choice


@compiled
def _descend(
    trees: Array, score: Array, visits: Array, child: Array, is_end: Array, node: Array, action: Array
) -> None:
    """Follows each tree from its `node` and `action` to an end, or to an action whose outcome is not known.

    An action of -1 is yet to be chosen. Below the root, the choice brings the visits nearest to the improved policy.
    """
    for index in range(len(trees)):
        tree = trees[index]
        while not is_end[tree, node[tree]]:
            at = node[tree]
            if action[tree] < 0:
                top = _LEAST_LEGAL
                count = 1
                for choice in range(score.shape[2]):
                    top = max(top, score[tree, at, choice])
                    count += visits[tree, at, choice]
                total = 0.0
                for choice in range(score.shape[2]):
                    if score[tree, at, choice] > _LEAST_LEGAL:
                        total += exp(score[tree, at, choice] - top)
                best = -2.0
                for choice in range(score.shape[2]):
                    if score[tree, at, choice] > _LEAST_LEGAL:
                        lack = exp(score[tree, at, choice] - top) / total - visits[tree, at, choice] / count
                        if lack > best:
                            best = lack
                            action[tree] = choice
            following = child[tree, at, action[tree]]
            if following == 0:
                break
            node[tree] = following
            action[tree] = -1


@compiled
def _back_up(
    leaf: Array,
    parent: Array,
    led_by: Array,
    mover: Array,
    reward: Array,
    value: Array,
    discount: float,
    visits: Array,
    total: Array,
    root_total: Array,
    bounds: Array,
    returns: Array,
) -> None:
    """Adds the return of each tree's path to the actions along it. `returns` [seats] is scratch space."""
    for tree in range(len(leaf)):
        node = leaf[tree]
        for seat in range(len(returns)):
            returns[seat] = value[tree, node, seat]
        while node > 0:
            for seat in range(len(returns)):
                returns[seat] = reward[tree, node, seat] + discount * returns[seat]
            action = led_by[tree, node]
            node = parent[tree, node]
            visits[tree, node, action] += 1
            total[tree, node, action] += returns[mover[tree, node]]
            expected = value[tree, node, mover[tree, node]]
            bounds[tree, 0] = min(bounds[tree, 0], min(returns[mover[tree, node]], expected))
            bounds[tree, 1] = max(bounds[tree, 1], max(returns[mover[tree, node]], expected))
            if node == 0:
                for seat in range(len(returns)):
                    root_total[tree, action, seat] += returns[seat]


@compiled
def _rescore(
    leaf: Array,
    parent: Array,
    mover: Array,
    value: Array,
    logit: Array,
    visits: Array,
    total: Array,
    bounds: Array,
    score: Array,
) -> None:
    """Updates the scores of the nodes above each leaf. Their softmax is the improved policy."""
    for tree in range(len(leaf)):
        whole_range = max(bounds[tree, 1] - bounds[tree, 0], 1e-8)
        node = leaf[tree]
        while node > 0:
            node = parent[tree, node]
            count = 0
            most = 0
            weight = 0.0
            weighted = 0.0
            for action in range(score.shape[2]):
                own = visits[tree, node, action]
                if own:
                    prior = max(exp(logit[tree, node, action]), 1e-30)
                    count += own
                    most = max(most, own)
                    weight += prior
                    weighted += prior * total[tree, node, action] / own
            # An action without a visit is worth a mix of the network's value and that of the visited ones.
            unvisited = (value[tree, node, mover[tree, node]] + count * weighted / weight) / (1 + count)
            low = -_LEAST_LEGAL
            high = _LEAST_LEGAL
            for action in range(score.shape[2]):
                if logit[tree, node, action] > _LEAST_LEGAL:
                    worth = unvisited
                    if visits[tree, node, action]:
                        worth = total[tree, node, action] / visits[tree, node, action]
                    score[tree, node, action] = worth
                    low = min(low, worth)
                    high = max(high, worth)
            least_range = _LEAST_RANGE * whole_range
            if node == 0:
                least_range = _LEAST_RANGE_AT_ROOT * whole_range
            scale = _VALUE_SCALE * (_VISITS_AT_START + most) / max(high - low, least_range)
            for action in range(score.shape[2]):
                if logit[tree, node, action] > _LEAST_LEGAL:
                    score[tree, node, action] = logit[tree, node, action] + scale * (score[tree, node, action] - low)


class Trees:
    """Node 0 of each tree is its root, and a simulation adds at most one node."""

    def __init__(self, count: int, simulations: int, actions: int, seats: int, discount: float) -> None:
        nodes = count, simulations + 1
        self._discount = discount
        self._simulations = simulations
        self.parent = np.zeros(nodes, np.int64)
        self.led_by = np.zeros(nodes, np.int64)
        self.mover = np.zeros(nodes, np.int64)
        self.is_end = np.zeros(nodes, np.bool_)
        self.reward = np.zeros((*nodes, seats))
        """What the latest move to each node has earned."""
        self.value = np.zeros((*nodes, seats))
        self.child = np.zeros((*nodes, actions), np.int32)
        """The node that an action always leads to. It is 0 if that is not known, or depends on chance."""
        self.visits = np.zeros((*nodes, actions), np.int32)
        self._logit = np.zeros((*nodes, actions), np.float32)
        self._score = np.zeros((*nodes, actions))
        self._total = np.zeros((*nodes, actions))
        """The sum of the mover's returns after each action."""
        self._root_total = np.zeros((count, actions, seats))
        self._bounds = np.tile([np.inf, -np.inf], (count, 1))
        """The lowest and the highest value that any mover has had in each tree."""
        self.node = np.zeros(count, np.int64)
        """Where the present simulation has got to in each tree."""
        self.action = np.zeros(count, np.int64)

    def judge(self, trees: Array, logits: Array, values: Array) -> None:
        """Gives the present node of these trees its log-probabilities [trees, actions] and values [trees, seats]."""
        place = trees, self.node[trees]
        self._logit[place] = self._score[place] = logits
        self.value[place] = values

    def plan(self) -> Array:
        """Returns `halving` for each tree, as [simulations, trees], once the roots are judged."""
        considered = (self._logit[:, 0] > _LEAST_LEGAL).sum(1).clip(max=_MOST_CONSIDERED)
        return np.stack([halving(count, self._simulations) for count in considered.tolist()], 1)

    def start(self, gumbel: Array, wanted_visits: Array) -> None:
        """Goes back to the roots, and chooses the best of the actions that have this number of visits."""
        self.node[:] = 0
        _choose_at_root(self._score, self.visits, gumbel, wanted_visits, self.action)

    def descend(self, trees: Array) -> Array:
        """Moves down these trees, and returns those that have stopped at an action whose outcome is not known."""
        _descend(trees, self._score, self.visits, self.child, self.is_end, self.node, self.action)
        return trees[self.action[trees] >= 0]

    def back_up(self) -> None:
        """Ends a simulation."""
        path = self.node, self.parent
        sums = self.visits, self._total, self._root_total, self._bounds, np.empty(self.value.shape[2])
        _back_up(*path, self.led_by, self.mover, self.reward, self.value, self._discount, *sums)
        _rescore(*path, self.mover, self.value, self._logit, self.visits, self._total, self._bounds, self._score)

    @property
    def root_scores(self) -> Array:
        return self._score[:, 0]

    def values_of(self, actions: Array) -> Array:
        """Returns the mean returns [trees, seats] after one visited action of each root."""
        trees = np.arange(len(actions))
        values: Array = self._root_total[trees, actions] / self.visits[trees, 0, actions, None]
        return values
