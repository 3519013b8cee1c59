"""Plays a round-robin tournament between players, and rates them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations, permutations

import numpy as np

from reinforge.core.errors import SettingsError
from reinforge.envs import EnvHost, EnvSource
from reinforge.multiagent.contestant import Contestant
from reinforge.multiagent.matches import Matches, Record, mean_and_error, with_interval
from reinforge.multiagent.sides import Payoff, has_stakes

_NUM_ENVS = 16
# Ratings are on OpenSkill's scale: its prior, and the lead that multiplies the odds of winning by e.
_PRIOR_MEAN = 25.0
_PRIOR_DEVIATION = 25 / 3
_SCALE = 2**0.5 * 25 / 6
_NEWTON_STEPS = 50


@dataclass(frozen=True)
class Pairing:
    """The games of one contestant, from one seat, against one opponent."""

    contestant: str
    seat: str
    opponent: str
    record: Record
    repetitive: bool
    """Whether all games were the very same, so that only one is counted."""


@dataclass(frozen=True)
class Standings:
    """The outcome of a tournament."""

    pairings: list[Pairing]
    ratings: dict[str, tuple[float, float]]
    """Each contestant's rating as a mean and a standard deviation, best first."""
    returns: dict[str, tuple[float, float]]
    """In a game with stakes, each contestant's mean return and its standard error, best first. They then rank it."""

    def __str__(self) -> str:
        lines = [
            f"{pairing.contestant} as {pairing.seat} against {pairing.opponent}: {pairing.record}"
            for pairing in self.pairings
        ]
        if self.returns:
            lines += ["", "Payoffs vary in size, so the ranking is by mean return:"]
            lines += [f"{with_interval(*earned)}  {name}" for name, earned in self.returns.items()]
        else:
            lines += ["", *(f"{mean:6.1f} +- {spread:.1f}  {name}" for name, (mean, spread) in self.ratings.items())]
        if any(pairing.repetitive for pairing in self.pairings):
            lines += [
                "",
                "note: some pairings played the same game each time, which counts once. Add --explore for more.",
            ]
        return "\n".join(lines)


def _by_return(results: list[tuple[str, str, Payoff]]) -> dict[str, tuple[float, float]]:
    if not has_stakes(payoff for _, _, payoff in results):
        return {}
    earned: dict[str, list[float]] = defaultdict(list)
    for first, second, payoff in results:
        earned[first].append(payoff.earned)
        earned[second].append(payoff.others)
    means = {name: mean_and_error(returns) for name, returns in earned.items()}
    return dict(sorted(means.items(), key=lambda item: -item[1][0]))


def _ratings(names: Sequence[str], results: list[tuple[str, str, Payoff]]) -> dict[str, tuple[float, float]]:
    """Fits the model of Bradley and Terry to all games at once. Rating them in turn would favour the last ones."""
    identity = np.eye(len(names))
    own = dict(zip(names, identity, strict=True))
    leads = np.array([own[first] - own[second] for first, second, _ in results]) / _SCALE
    outcomes = np.array([payoff.outcome for _, _, payoff in results])
    skills = np.zeros(len(names))
    for _ in range(_NEWTON_STEPS):
        expected = 1 / (1 + np.exp(-leads @ skills))
        gradient = leads.T @ (outcomes - expected) - skills / _PRIOR_DEVIATION**2
        covariance = np.linalg.inv((leads.T * expected * (1 - expected)) @ leads + identity / _PRIOR_DEVIATION**2)
        skills += covariance @ gradient
    # Games tell only differences, so each deviation is that of the distance from the field's mean.
    centring = identity - 1 / len(names)
    deviations = np.sqrt(np.diag(centring @ covariance @ centring))
    return {names[at]: (_PRIOR_MEAN + float(skills[at]), float(deviations[at])) for at in (-skills).argsort()}


def round_robin(
    source: EnvSource, names: Sequence[str], games: int, explore: bool, seed: int, simulations: int = 0
) -> Standings:
    """Plays `games` games for each pair from each seat. Each name stands for a player, and runs may search."""
    if len(set(names)) < max(len(names), 2):
        raise SettingsError("a tournament needs two or more different players, such as runs, module:name or `random`")
    contestants = {name: Contestant.of(name, f"the player '{name}'", explore) for name in names}
    if simulations and not any(contestant.policies for contestant in contestants.values()):
        raise SettingsError("simulations: need a trained policy to guide them, and none of the players is a run")
    for name, contestant in contestants.items():
        if contestant.policies:
            contestants[name] = replace(contestant, simulations=simulations)
    matches = Matches(EnvHost(source, _NUM_ENVS), seed, "auto")
    sides = matches.sides
    pairings = []
    results = []
    # One side against several mostly loses, so each contestant of a pair must have its turn at being the one.
    pairs = combinations(names, 2) if len(sides.names) == 2 else permutations(names, 2)
    for first, second in pairs:
        by_seat = []
        for seat in sides.names:
            payoffs = matches.payoffs(contestants[first], seat, contestants[second], games)
            pairings.append(Pairing(first, seat, second, Record.of(payoffs), len(payoffs) < games))
            by_seat.append(payoffs)
        # A seat may be an advantage, so one whose games were all the same must weigh as much as the others.
        most = max(map(len, by_seat))
        for payoffs in by_seat:
            results += [(first, second, payoff) for payoff in payoffs * (most // len(payoffs))]
    return Standings(pairings, _ratings(names, results), _by_return(results))
