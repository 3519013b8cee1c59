"""How far one player is ahead of another, and how surely a mean lies below a limit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from reinforge.multiagent.matches import Record, score_interval
from reinforge.multiagent.sides import Payoff
from reinforge.spaces.leaves import Array

# A sum of float32 costs that should equal its limit may exceed it by this fraction.
_ROUNDING = 1e-6
_FEWEST_FOR_SKEWNESS = 10
_Z = 1.96


def figure(value: float) -> str:
    """Returns a number as text, with three digits that count or as a whole number."""
    if abs(value) >= 100:
        return f"{value:,.0f}"
    return f"{value:.3g}"


def by_task(scores: Array, tasks: int) -> Array:
    """Averages scores [..., episodes] by task, if the episodes repeat so many. Repeats would narrow an interval."""
    if not 0 < tasks < scores.shape[-1]:
        return scores
    return np.stack([scores[..., task::tasks].mean(-1) for task in range(tasks)], -1)


def reach_of(samples: Sequence[Array]) -> float:
    """Returns half the width of the 95% interval for the sum of these samples' means (Satterthwaite 1946)."""
    # SciPy takes a while to import, and most runs never need it.
    from scipy.special import stdtrit

    if any(len(sample) < 2 for sample in samples):
        return math.inf
    variances = np.array([sample.var(ddof=1) / len(sample) for sample in samples])
    total = variances.sum()
    if not total:
        return 0.0
    freedom = 1 / ((variances / total) ** 2 / [len(sample) - 1 for sample in samples]).sum()
    return float(stdtrit(freedom, 0.975) * math.sqrt(total))


def _shift_for_skewness(sample: Array) -> float:
    """Returns how far a long tail moves the ends of the mean's 95% interval, to first order (Cornish-Fisher)."""
    if len(sample) < _FEWEST_FOR_SKEWNESS or not sample.var():
        return 0.0
    third_moment = np.mean((sample - sample.mean()) ** 3)
    return float(third_moment / sample.var() * (2 * _Z**2 + 1) / (6 * len(sample)))


@dataclass(frozen=True)
class Difference:
    """How much higher one player scores than another."""

    mean: float
    """The mean difference."""
    interval: tuple[float, float]
    """Its 95% interval."""

    @classmethod
    def paired(cls, ours: ArrayLike, theirs: ArrayLike) -> Self:
        """Compares scores [episodes] or [seeds, episodes] of the same episodes.

        The interval covers the choice of episodes, and for a side with several seeds the choice of those.
        """
        sides = [np.atleast_2d(np.asarray(scores, float)) for scores in (ours, theirs)]
        by_episode = sides[0].mean(0) - sides[1].mean(0)
        by_seed = [scores.mean(1) for scores in sides if len(scores) > 1]
        mean = float(by_episode.mean())
        # A sample with too few of the rare, extreme episodes also looks too steady. So that side gets more room.
        shift = _shift_for_skewness(by_episode)
        if len(by_episode) > 1 and all(np.isin(scores, (-1, 0, 1)).all() for scores in sides):
            # Successes may never have differed in so few episodes. One more each way allows for that, as in the
            # adjusted Wald interval for paired proportions.
            by_episode = np.append(by_episode, (-1, 1))
        # Pooled with the episodes' many degrees of freedom, three seeds that happen to agree would count as sure.
        reach = math.hypot(reach_of([by_episode]), reach_of(by_seed))
        return cls(mean, (mean - reach + min(shift, 0), mean + reach + max(shift, 0)))

    @classmethod
    def of_games(cls, by_side: Sequence[Sequence[Payoff]], has_stakes: bool) -> Self:
        """Returns the margin over an even match: in the share of wins, or with stakes in the return.

        Each side counts alike, also one whose games were all the same and so count once.
        """
        if has_stakes:
            leads = [np.array([payoff.earned - payoff.others for payoff in own]) / 2 for own in by_side]
            mean = float(np.mean([own.mean() for own in leads]))
            reach = reach_of(leads) / len(leads)
            return cls(mean, (mean - reach, mean + reach))
        records = [Record.of(list(own)) for own in by_side]
        score = float(np.mean([record.score for record in records]))
        games = len(records) ** 2 / sum(1 / record.games for record in records)
        low, high = score_interval(score, games)
        even = fmean(fmean(payoff.even for payoff in own) for own in by_side)
        return cls(score - even, (low - even, high - even))

    def in_words(self, other: str) -> str:
        """Says whether the player beats the other, by how much, and how surely."""
        low, high = self.interval
        if low > 0:
            return f"beats {other} by {figure(self.mean)} (95% interval {figure(low)} to {figure(high)})"
        if high < 0:
            return f"loses to {other} by {figure(-self.mean)} (95% interval {figure(-high)} to {figure(-low)})"
        return f"is not shown to differ from {other}: {self}"

    def __str__(self) -> str:
        low, high = self.interval
        return f"{figure(self.mean)} (95% interval {figure(low)} to {figure(high)})"


@dataclass(frozen=True)
class Cost:
    """What a policy spends in an episode, of a number that a constraint limits."""

    mean: float
    """The mean over the episodes."""
    high: float
    """The upper end of its 95% interval."""
    limit: float
    """The constraint's limit."""

    @classmethod
    def of(cls, sums: Array, limit: float) -> Self:
        mean = float(sums.mean())
        if len(sums) == 1:
            return cls(mean, mean, limit)
        high = mean + reach_of([sums]) + max(_shift_for_skewness(sums), 0)
        if mean and np.isin(sums, (0, 1)).all():
            # A few crashes among many episodes say less of their rate than Student's interval would.
            high = score_interval(mean, len(sums))[1]
        return cls(mean, high, limit)

    def _allows(self, value: float) -> bool:
        return value <= self.limit + _ROUNDING * abs(self.limit)

    @property
    def is_within(self) -> bool:
        """Whether `high` is within the limit. The mean alone would favour a policy that was lucky."""
        return self._allows(self.high)

    @property
    def is_over(self) -> bool:
        """Whether even the mean is over the limit."""
        return not self._allows(self.mean)

    def in_words(self, name: str, episodes: int) -> str:
        """Says whether the limit is kept, and how surely so many episodes show that."""
        if math.isnan(self.mean):
            return f"the env never gave {name}, so its limit of {self.limit:g} is not checked"
        unseen_rate = score_interval(0, episodes)[1]
        if self.mean == self.high == 0 and 0 <= self.limit < unseen_rate:
            return (
                f"{name} never occurred, which meets its limit of {self.limit:g}, but {episodes:,} episodes cannot "
                f"rule out that it occurs in {100 * unseen_rate:.2g}% of them"
            )
        if self.is_within:
            where = "within"
        elif self._allows(self.mean):
            where = f"but may be up to {figure(self.high)}, so it is not surely within"
        else:
            where = "over"
        return f"{name} averages {figure(self.mean)}, {where} its limit of {self.limit:g}"
