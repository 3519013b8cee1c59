"""Estimators that weight logged steps by how much likelier the policy is to take them (Thomas and Brunskill 2016)."""

import numpy as np

from reinforge.spaces.leaves import Array

_LARGEST_LOG_WEIGHT = 300


class ImportanceWeights:
    """For each step, the product of the probability ratios of its episode up to and including it.

    Each episode's steps are together and in order. An estimate takes `counts`, the number of copies of each.
    """

    def __init__(self, episode: Array, time: Array, log_ratio: Array, gamma: float) -> None:
        self._episode = episode
        self._time = time
        self._is_last = np.append(time[1:] == 0, True)
        totals = np.concatenate([ratios.cumsum() for ratios in np.split(log_ratio, np.flatnonzero(time == 0)[1:])])
        self._weights = np.exp(np.minimum(totals, _LARGEST_LOG_WEIGHT))
        self._discounts = gamma ** np.arange(time.max() + 1)

    def _normalised(self, counts: Array) -> tuple[Array, Array]:
        """Returns each step's share among the episodes at its time, and the share that it had a step earlier."""
        time = self._time
        last = self._is_last
        size = len(self._discounts)
        weights = self._weights * counts[self._episode]
        # An episode that has ended keeps its last weight, and earns nothing more.
        totals = np.bincount(time, weights, size) + np.bincount(time[last] + 1, weights[last], size + 1).cumsum()[:-1]
        shares = weights / np.where(totals > 0, totals, 1)[time]
        return shares, np.where(time == 0, counts[self._episode] / counts.sum(), np.roll(shares, 1))

    def per_decision(self, counts: Array, reward: Array) -> float:
        """Weighted per-decision importance sampling."""
        return float(self._discounts[self._time] @ (self._normalised(counts)[0] * reward))

    def doubly_robust(self, counts: Array, reward: Array, q_value: Array, value: Array) -> float:
        """The weighted doubly robust estimate, given a model's values of each step's logged action and of its state."""
        now, before = self._normalised(counts)
        return float(self._discounts[self._time] @ (now * (reward - q_value) + before * value))

    def _final(self, horizon: int) -> Array:
        """Returns each episode's weight after `horizon` steps, or at its end if it is shorter."""
        ends = (self._time == horizon - 1) | (self._is_last & (self._time < horizon))
        return np.asarray(self._weights[ends])

    def effective_episodes(self, horizon: int) -> float:
        """Kish's effective sample size of the weights."""
        weights = self._final(horizon)
        if np.square(weights).any():
            return float(weights.sum() ** 2 / np.square(weights).sum())
        return 0.0

    def unaccounted(self, horizon: int) -> float:
        """How far the mean weight is from 1. It falls short by the chance that the policy does what the log cannot."""
        return float(abs(1 - self._final(horizon).mean()))

    def unaccounted_beyond_chance(self, horizon: int) -> float:
        """That distance if it is over three standard errors, and otherwise 0."""
        weights = self._final(horizon)
        distance = self.unaccounted(horizon)
        if distance > 3 * weights.std() / np.sqrt(len(weights)):
            return distance
        return 0.0
