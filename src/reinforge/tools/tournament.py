"""Plays a round-robin tournament between runs, and rates them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from reinforge.core.errors import SettingsError
from reinforge.envs import EnvHost, EnvSource
from reinforge.multiagent.matches import Contestant, MatchRunner, Record
from reinforge.multiagent.pool import new_rating, rate
from reinforge.storage.loading import load_all

_NUM_ENVS = 16


@dataclass(frozen=True)
class Pairing:
    contestant: str
    seat: str
    opponent: str
    record: Record
    repetitive: bool
    """Whether all its games had the same length and returns."""


@dataclass(frozen=True)
class Standings:
    pairings: list[Pairing]
    ratings: dict[str, tuple[float, float]]
    """Each contestant's rating as a mean and a standard deviation, best first."""

    def __str__(self) -> str:
        lines = [f"{it.contestant} as {it.seat} against {it.opponent}: {it.record}" for it in self.pairings]
        lines += ["", *(f"{mean:6.1f} +- {deviation:.1f}  {name}" for name, (mean, deviation) in self.ratings.items())]
        if any(it.repetitive for it in self.pairings):
            lines += [
                "",
                "note: some pairings played the same game each time, so their intervals mean little. Add --explore.",
            ]
        return "\n".join(lines)


def round_robin(source: EnvSource, names: Sequence[str], games: int, explore: bool, seed: int) -> Standings:
    """Plays `games` games for each pair from each seat. Each name is a run, a checkpoint's folder, or `random`."""
    if len(set(names)) < max(len(names), 2):
        raise SettingsError("a tournament needs two or more different contestants: runs, checkpoints or `random`")
    contestants = {name: Contestant(None if name == "random" else load_all(name), explore) for name in names}
    matches = MatchRunner(EnvHost(source, _NUM_ENVS), seed, "auto")
    sides, pairings, results = matches.sides(), [], []
    for first, second in combinations(names, 2):
        for seat in sides.names:
            episodes = list(matches.play(contestants[first], seat, contestants[second], games))
            outcomes = [sides.outcome(episode.returns, seat) for episode in episodes]
            alike = games > 1 and len({(it.length, *it.returns.values()) for it in episodes}) == 1
            pairings.append(Pairing(first, seat, second, Record.of(outcomes), alike))
            results += [(first, second, outcome) for outcome in outcomes]
    ratings = {name: new_rating() for name in names}
    # Ratings depend on the order of the games, so the games are shuffled.
    for index in np.random.default_rng(seed).permutation(len(results)):
        first, second, outcome = results[index]
        ratings[first], ratings[second] = rate(ratings[first], ratings[second], outcome)
    ranked = sorted(ratings.items(), key=lambda item: -item[1].mu)
    return Standings(pairings, {name: (rating.mu, rating.sigma) for name, rating in ranked})
