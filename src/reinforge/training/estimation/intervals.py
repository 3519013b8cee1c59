"""The 95% intervals of estimates: what chance explains, and the allowances for what a log cannot show."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from reinforge.multiagent.matches import score_interval
from reinforge.spaces.leaves import Array
from reinforge.training.differences import Difference, reach_of

_RESAMPLES = 400
_STUDENTS_T = 2.262
"""The 97.5% quantile of Student's t for the ten members of the ensemble."""


class Estimated(NamedTuple):
    """One method's estimate, with its 95% interval."""

    value: float
    interval: tuple[float, float]

    def __str__(self) -> str:
        return f"{self.value:.4g} ({self.interval[0]:.4g} to {self.interval[1]:.4g})"


class Sampled(NamedTuple):
    """A method's results, with intervals that cover only the choice of episodes."""

    own: Estimated
    gain: Estimated
    """Over the logged return of the same episodes."""


def bootstrapped(estimator: Callable[[Array], float], returns: Array, random: np.random.Generator) -> Sampled:
    """Bootstraps an estimator, which takes the number of copies of each episode."""
    episodes = len(returns)
    values = []
    gains = []
    for _ in range(_RESAMPLES):
        counts = random.multinomial(episodes, np.full(episodes, 1 / episodes))
        values.append(estimator(counts))
        gains.append(values[-1] - float(counts @ returns) / episodes)
    value = estimator(np.ones(episodes))
    return Sampled(Estimated(value, _middle(values)), Estimated(value - float(returns.mean()), _middle(gains)))


def _middle(resampled: list[float]) -> tuple[float, float]:
    low, high = np.quantile(resampled, [0.025, 0.975]).tolist()
    return low, high


def _allowing_for_few(estimated: Estimated, by_episode: Array) -> Estimated:
    """Lets the interval cover Student's. A bootstrap of a few episodes varies less than new episodes would."""
    reach = reach_of([by_episode])
    low = min(estimated.interval[0], estimated.value - reach)
    high = max(estimated.interval[1], estimated.value + reach)
    return Estimated(estimated.value, (low, high))


def of_mean(returns: Array, random: np.random.Generator) -> Estimated:
    """Returns the mean of the episodes' returns."""
    mean = bootstrapped(lambda counts: float(counts @ returns / len(returns)), returns, random).own
    return _allowing_for_few(mean, returns)


def of_ensemble(starts: Array, returns: Array) -> Sampled:
    """Returns the mean of the values [members, episodes] that an ensemble gives the first steps."""

    def mean_of(values: Array) -> Estimated:
        by_episode = values.mean(0)
        error = math.sqrt(values.mean(1).var(ddof=1) + by_episode.var(ddof=1) / len(by_episode))
        mean = float(values.mean())
        estimated = Estimated(mean, (mean - _STUDENTS_T * error, mean + _STUDENTS_T * error))
        return _allowing_for_few(estimated, by_episode)

    return Sampled(mean_of(starts), mean_of(starts - returns))


def allowing_for_rare(estimated: Estimated, returns: Array, effective: float, missed: float = 0.0) -> Estimated:
    """Lets the interval reach as far as the most extreme logged returns would take it, at a rate too low to show.

    A bootstrap knows only the episodes that have weight. If none of those has a rare reward, its interval is a point.
    `missed` is the share of the policy's episodes that those are known not to stand for.
    """
    rate = min(score_interval(0, effective)[1] + missed, 1)
    value = estimated.value
    low = min(estimated.interval[0], value + rate * (returns.min() - value))
    high = max(estimated.interval[1], value + rate * (returns.max() - value))
    return Estimated(value, (float(low), float(high)))


def widened(estimated: Estimated, share: float, least: float, most: float) -> Estimated:
    """Lets this share of the return be anything from `least` to `most`."""
    low, high = estimated.interval
    interval = low + share * min(least - low, 0), high + share * max(most - high, 0)
    return Estimated(estimated.value, (float(interval[0]), float(interval[1])))


def gain_with_allowances(sampled: Sampled, final: Estimated, mean: Estimated, logged: Estimated) -> Difference:
    """Widens the gain's interval by all that was added to the method's own, and to that of the logged `mean`."""
    added = np.subtract(final.interval, sampled.own.interval)
    added_to_logged = np.subtract(logged.interval, mean.interval)
    # A higher logged return makes a lower gain.
    low, high = (sampled.gain.interval + added - added_to_logged[::-1]).tolist()
    return Difference(sampled.gain.value, (low, high))
