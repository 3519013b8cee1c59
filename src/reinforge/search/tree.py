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
    judged: Array,
    logit: Array,
    discount: float,
    arrivals: Array,
    value: Array,
    visits: Array,
    total: Array,
    bounds: Array,
    score: Array,
    gain: Array,
) -> None:
    """Updates the scores and the values of the nodes above each leaf. `gain` [seats] is scratch space."""
    for tree in range(len(leaf)):
        node = leaf[tree]
        for seat in range(len(gain)):
            gain[seat] = value[tree, node, seat]
        while node > 0:
            arrivals[tree, node] += 1
            below = node
            node = parent[tree, below]
            taken = led_by[tree, below]
            own_seat = mover[tree, node]
            visits[tree, node, taken] += 1
            for seat in range(len(gain)):
                total[tree, node, taken, seat] += reward[tree, below, seat] + discount * gain[seat]
            worth = reward[tree, below, own_seat] + discount * value[tree, below, own_seat]
            expected = judged[tree, node, own_seat]
            bounds[tree, 0] = min(bounds[tree, 0], min(worth, expected))
            bounds[tree, 1] = max(bounds[tree, 1], max(worth, expected))

            # An action without a visit is worth a mix of the network's value and that of the visited ones.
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
                    weighted += prior * total[tree, node, action, own_seat] / own
            unvisited = (expected + count * weighted / weight) / (1 + count)

            # The softmax of the scores is the improved policy.
            low = -_LEAST_LEGAL
            high = _LEAST_LEGAL
            for action in range(score.shape[2]):
                if logit[tree, node, action] > _LEAST_LEGAL:
                    worth = unvisited
                    if visits[tree, node, action]:
                        worth = total[tree, node, action, own_seat] / visits[tree, node, action]
                    score[tree, node, action] = worth
                    low = min(low, worth)
                    high = max(high, worth)
            least_share = _LEAST_RANGE
            if node == 0:
                least_share = _LEAST_RANGE_AT_ROOT
            least_range = least_share * max(bounds[tree, 1] - bounds[tree, 0], 1e-8)
            scale = _VALUE_SCALE * (_VISITS_AT_START + most) / max(high - low, least_range)
            top = _LEAST_LEGAL
            for action in range(score.shape[2]):
                if logit[tree, node, action] > _LEAST_LEGAL:
                    score[tree, node, action] = logit[tree, node, action] + scale * (score[tree, node, action] - low)
                    if visits[tree, node, action]:
                        top = max(top, score[tree, node, action])

            # A single agent's visits count as far as it would still make them, so that refuted moves drop out of a
            # value. In a game all count, since the network's errors would add up in taking each side's best.
            for seat in range(len(gain)):
                weight = 0.0
                weighted = 0.0
                for action in range(score.shape[2]):
                    if visits[tree, node, action]:
                        share = 1.0
                        if len(gain) == 1:
                            share = exp(score[tree, node, action] - top)
                        weight += share * visits[tree, node, action]
                        weighted += share * total[tree, node, action, seat]
                new = (judged[tree, node, seat] + count * weighted / weight) / (1 + count)
                # The new value also replaces the old one in each earlier arrival here.
                gain[seat] = new + arrivals[tree, node] * (new - value[tree, node, seat])
                value[tree, node, seat] = new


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
        self._judged = np.zeros((*nodes, seats))
        """The network's values."""
        self._value = np.zeros((*nodes, seats))
        """Those values mixed with what the search has found below each node."""
        self._arrivals = np.zeros(nodes, np.int64)
        self.child = np.zeros((*nodes, actions), np.int32)
        """The node that an action always leads to. It is 0 if that is not known, or depends on chance."""
        self.visits = np.zeros((*nodes, actions), np.int32)
        self._logit = np.zeros((*nodes, actions), np.float32)
        self._score = np.zeros((*nodes, actions))
        self._total = np.zeros((*nodes, actions, seats))
        """The sum over an action's visits of its reward and of the present value of the node that it led to."""
        self._bounds = np.tile([np.inf, -np.inf], (count, 1))
        """The lowest and the highest value that any mover has had in each tree."""
        self.node = np.zeros(count, np.int64)
        """Where the present simulation has got to in each tree."""
        self.action = np.zeros(count, np.int64)

    def judge(self, trees: Array, logits: Array, values: Array) -> None:
        """Gives the present node of these trees its log-probabilities [trees, actions] and values [trees, seats]."""
        place = trees, self.node[trees]
        self._logit[place] = self._score[place] = logits
        self._value[place] = self._judged[place] = values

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
        nodes = self.parent, self.led_by, self.mover, self.reward, self._judged, self._logit
        updated = self._arrivals, self._value, self.visits, self._total, self._bounds, self._score
        _back_up(self.node, *nodes, self._discount, *updated, np.empty(self._value.shape[2]))

    @property
    def root_scores(self) -> Array:
        return self._score[:, 0]

    def values_of(self, actions: Array) -> Array:
        """Returns the values [trees, seats] after one visited action of each root."""
        trees = np.arange(len(actions))
        values: Array = self._total[trees, 0, actions] / self.visits[trees, 0, actions, None]
        return values
