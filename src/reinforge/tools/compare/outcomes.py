"""The numbers of a comparison, and what they say in words and tables."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations
from statistics import fmean

import numpy as np

from reinforge.core.errors import SettingsError
from reinforge.core.settings import suggestion
from reinforge.spaces.leaves import Array
from reinforge.tools.compare.trace import Trace
from reinforge.training.differences import Cost, Difference, by_task, figure

Table = tuple[list[str], list[list[str]]]
"""A head and rows."""

_WORST_EPISODES = 3
_MOST_PLAYERS_FOR_ALL_PAIRS = 4


@dataclass(frozen=True)
class Outcome:
    """How one player did. Each array is [seeds, episodes]."""

    scores: Array
    lengths: Array
    totals: dict[str, Array]
    """For each number in the infos, its sum over an episode."""
    costs: dict[str, list[Cost]]
    """For each limit, what each seed spends."""
    tasks: int = 0
    """The number of prompts after which the episodes repeat them, or 0."""

    @property
    def samples(self) -> Array:
        """The scores that are independent of each other: a prompt counts once, however often it was asked."""
        return by_task(self.scores, self.tasks)

    @property
    def mean(self) -> float:
        return float(self.samples.mean())

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% interval of `mean`, over episodes and seeds."""
        return Difference.paired(self.samples, np.zeros(self.samples.shape[1])).interval

    @property
    def within_limits(self) -> bool:
        """Whether every seed surely keeps every limit."""
        return all(cost.is_within for costs in self.costs.values() for cost in costs)

    def spent(self, name: str) -> float:
        """Returns the mean that a limit applies to. Unlike `totals`, it leaves out the fixed agents."""
        return fmean(cost.mean for cost in self.costs[name])

    def standing(self, name: str) -> str:
        """Says whether a limit is kept. Any one seed may be deployed, so each must keep it."""
        costs = self.costs[name]
        over = sum(cost.is_over for cost in costs)
        unsure = sum(not cost.is_within for cost in costs)
        if not unsure:
            return "within"
        words = "over" if over else "not surely within"
        if len(costs) == 1:
            return words
        return f"{words} in {over or unsure} of {len(costs)} seeds"


def _span(interval: tuple[float, float]) -> str:
    return " to ".join(map(figure, interval))


@dataclass(frozen=True, repr=False, eq=False)
class Outcomes:
    """How all players did on the same episodes."""

    players: dict[str, Outcome]
    """Each player's `mean`, `interval` and `within_limits`, and its `scores` and `totals` as [seeds, episodes]."""
    env: str
    seed: int
    """The seed of the episodes, with which `evaluate` plays them again."""
    metric: str | None
    notes: list[str]
    """What to keep in mind when reading the numbers."""
    traces: dict[str, Trace]

    def difference(self, first: str, second: str) -> Difference:
        """Returns how much higher `first` scores than `second`, as a `mean` and its 95% `interval`.

        It is paired by episode, and covers the choice of seeds where there are several.
        """
        for name in (first, second):
            if name not in self.players:
                raise SettingsError(f"the comparison has no player {name!r}. {suggestion(name, self.players)}")
        if first == second:
            raise SettingsError(f"a difference needs two players, but both are {first!r}")
        return Difference.paired(self.players[first].samples, self.players[second].samples)

    @property
    def _first(self) -> Outcome:
        return next(iter(self.players.values()))

    @property
    def episodes(self) -> int:
        return int(self._first.scores.shape[1])

    @property
    def score_name(self) -> str:
        return self.metric or "return"

    @property
    def ranked(self) -> list[str]:
        return sorted(self.players, key=lambda name: -self.players[name].mean)

    @property
    def pairs(self) -> list[tuple[str, str]]:
        """The pairs to show, with the higher mean first. Among many players, one is the leader or the first named."""
        pairs = list(combinations(self.ranked, 2))
        if len(self.players) <= _MOST_PLAYERS_FOR_ALL_PAIRS:
            return pairs
        return [pair for pair in pairs if {self.ranked[0], next(iter(self.players))} & set(pair)]

    def _on_lead(self, leader: str, other: str) -> Iterator[str]:
        lead = self.difference(leader, other)
        amount = f"{figure(lead.mean)} in {self.score_name} per episode (95% interval {_span(lead.interval)})"
        if lead.interval[0] > 0:
            yield f"{leader} beats {other} by {amount}."
            return
        yield f"No clear winner between {leader} and {other}: they differ by {amount}."
        seeds = self.players[leader].samples
        if all(Difference.paired(own, self.players[other].samples).interval[0] > 0 for own in seeds):
            yield (
                f"Each of the {len(seeds)} seeds of {leader} beats {other}, but they differ too much to say that of "
                "the method. More seeds would tell."
            )

    @property
    def headline(self) -> list[str]:
        """Sentences on how the leader does against the runner-up and the first player named, and on the limits."""
        leader, second = self.ranked[:2]
        sentences: list[str] = []
        for other in dict.fromkeys([second, next(iter(self.players))]):
            if other != leader:
                sentences += self._on_lead(leader, other)
        for cost, seeds in self._first.costs.items():
            standings = "; ".join(f"{name} is {self.players[name].standing(cost)}" for name in self.ranked)
            sentences.append(f"The limit on {cost} is {seeds[0].limit:g}: {standings}.")
        return sentences

    @property
    def setting(self) -> str:
        return f"All played the same {self.episodes:,} episodes (seed {self.seed}) of {self.env}."

    def summary_table(self) -> Table:
        head = [
            "Player",
            "Seeds (their means)",
            f"Mean {self.score_name}",
            "95% interval",
            "Worst episode",
            "Mean steps",
        ]
        head += [f"{name} (limit {costs[0].limit:g})" for name, costs in self._first.costs.items()]
        rows = []
        for name in self.ranked:
            own = self.players[name]
            seeds = str(len(own.scores))
            if len(own.scores) > 1:
                seeds += f" ({_span((own.samples.mean(1).min(), own.samples.mean(1).max()))})"
            row = [name, seeds, figure(own.mean), _span(own.interval)]
            row += [figure(own.scores.min()), figure(own.lengths.mean())]
            rows.append(row + [f"{figure(own.spent(cost))}, {own.standing(cost)}" for cost in own.costs])
        return head, rows

    def differences_table(self) -> Table:
        rows = []
        for first, second in self.pairs:
            lead = self.difference(first, second)
            by_episode = self.players[first].scores.mean(0) - self.players[second].scores.mean(0)
            shares = [f"{share.mean():.0%} of episodes" for share in (by_episode > 0, by_episode < 0)]
            clear = "yes" if lead.interval[0] > 0 else "no"
            rows.append([f"{first} against {second}", figure(lead.mean), _span(lead.interval), clear, *shares])
        return ["Pair", "Lead", "95% interval", "Clear", "Ahead in", "Behind in"], rows

    def worst_table(self) -> Table:
        """Each player's worst episodes, with what all scored there. Of several seeds, the lowest counts."""
        lowest = {name: self.players[name].scores.min(0) for name in self.ranked}
        worst_for: dict[int, list[str]] = {}
        for name, scores in lowest.items():
            for episode in np.argsort(scores, kind="stable")[:_WORST_EPISODES].tolist():
                worst_for.setdefault(episode, []).append(name)
        rows = [
            [str(episode), ", ".join(names), *(figure(scores[episode]) for scores in lowest.values())]
            for episode, names in worst_for.items()
        ]
        return ["Episode", "Among the worst of", *lowest], rows

    def infos_table(self) -> Table:
        rows = []
        for info in self._first.totals:
            sums = [self.players[name].totals[info] for name in self.ranked]
            rows.append([info, *(f"{figure(own.mean())} (at most {figure(own.max())})" for own in sums)])
        return ["Sum over an episode", *self.ranked], rows
