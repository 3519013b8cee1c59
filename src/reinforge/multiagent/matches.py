"""Plays matches between two contestants, and counts the results from each side."""

import math
import zlib
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, stdev

from reinforge.capture import Engine
from reinforge.collect import PolicyRouter
from reinforge.collect.episode_log import EpisodeLog, Trajectory
from reinforge.collect.play import play
from reinforge.core.errors import SettingsError
from reinforge.core.global_randomness import GlobalRandomness
from reinforge.core.seeding import derive_seed
from reinforge.envs import EnvHost, EnvInfo, Episode
from reinforge.multiagent.contestant import Contestant
from reinforge.multiagent.sides import Payoff, Sides, Teams, has_stakes

_Z = 1.96
_PROBING_GAMES = 20
_MOST_GAMES_FOR_SIDES = 200


def mean_and_error(values: Sequence[float]) -> tuple[float, float]:
    """Returns the mean and its standard error."""
    if len(values) > 1:
        return fmean(values), stdev(values) / math.sqrt(len(values))
    # One value gives no estimate of the error, so its own size stands in for that.
    return fmean(values), abs(values[0])


def interval_of(mean: float, error: float) -> tuple[float, float]:
    """Returns the 95% interval, by the normal approximation."""
    return mean - _Z * error, mean + _Z * error


def score_interval(score: float, games: float) -> tuple[float, float]:
    """Returns the 95% interval of a share of wins (Wilson 1927). With draws, it is wider than it needs to be."""
    pull = _Z**2 / games
    reach = _Z * math.sqrt((score * (1 - score) + pull / 4) / games)
    low = (score + pull / 2 - reach) / (1 + pull)
    high = (score + pull / 2 + reach) / (1 + pull)
    return max(low, 0.0), min(high, 1.0)


def with_interval(mean: float, error: float) -> str:
    """Returns the mean as text, followed by its 95% interval."""
    return "{:.3g} ({:.3g} to {:.3g})".format(mean, *interval_of(mean, error))


@dataclass(frozen=True)
class Record:
    """A contestant's results from one side of a game."""

    wins: int
    draws: int
    losses: int
    mean_return: float = 0.0
    return_error: float = 0.0
    """The standard error of `mean_return`."""

    @classmethod
    def of(cls, payoffs: list[Payoff]) -> "Record":
        outcomes = [payoff.outcome for payoff in payoffs]
        mean, error = mean_and_error([payoff.earned for payoff in payoffs])
        return cls(outcomes.count(1), outcomes.count(0.5), outcomes.count(0), mean, error)

    @property
    def games(self) -> int:
        return self.wins + self.draws + self.losses

    @property
    def score(self) -> float:
        """The score from 0 to 1, in which a draw counts as half a win."""
        return (self.wins + self.draws / 2) / self.games

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% interval of the score."""
        return score_interval(self.score, self.games)

    @property
    def return_interval(self) -> tuple[float, float]:
        """The 95% interval of `mean_return`, by the normal approximation."""
        return interval_of(self.mean_return, self.return_error)

    def __str__(self) -> str:
        low, high = self.interval
        counts = f"{self.wins} won, {self.draws} drawn, {self.losses} lost"
        earned = with_interval(self.mean_return, self.return_error)
        return f"{counts}: score {self.score:.3f} ({low:.3f} to {high:.3f}), mean return {earned}"


def _checksum(trajectories: list[Trajectory]) -> int:
    """Returns a number that differs between games whose observations, rewards or actions do."""
    checksum = 0
    for trajectory in trajectories:
        for values in (*(row.values() for row in trajectory.seen), *trajectory.actions):
            for value in values:
                checksum = zlib.crc32(value.tobytes(), checksum)
    return checksum


@dataclass(frozen=True)
class Matches:
    """Plays matches on the envs of one host."""

    envs: EnvHost
    seed: int
    engine: Engine
    teams: Teams | None = None

    @cached_property
    def sides(self) -> Sides:
        """The sides as given, or else by the agents' names and by the payoffs of random play."""
        with GlobalRandomness(self.seed), closing(self.envs.open(1, self.seed)) as env:
            sides = Sides(env.agents, self.teams)
        if len(sides.names) < 2:
            raise SettingsError("env: a contest needs an env with at least two agents")
        if self.teams is not None or len(sides.names) == 2:
            return sides
        anyone = Contestant()
        with closing(self.play(anyone, "", anyone, _MOST_GAMES_FOR_SIDES, at_once=1)) as games:
            return sides.joined_by_payoffs(game.returns for game in games)

    def play(
        self,
        first: Contestant,
        side: str,
        second: Contestant,
        games: int,
        at_once: int | None = None,
        log: EpisodeLog | None = None,
    ) -> Generator[Episode, None, None]:
        """Yields games in which the first contestant takes one side, and the second takes all others."""
        seed = derive_seed(self.seed, side)
        # Finding the sides takes envs, so it comes before these are opened.
        sides = None if first is second else self.sides
        contestants = {"first": first, "second": second}

        def party_of(agent: str) -> str:
            if sides is not None and sides.of(agent) == side:
                return "first"
            return "second"

        def router_for(env: EnvInfo) -> PolicyRouter:
            routers = {}
            for party, contestant in contestants.items():
                agents = [agent for agent in env.agents if party_of(agent) == party]
                routers[party] = contestant.router(env, agents, seed, self.engine)
            router = PolicyRouter.joining(routers, lambda new: party_of(new.agent))
            return log.router(router) if log else router

        with (
            self.envs.serving(first.is_code or second.is_code, first.searches or second.searches),
            play(self.envs, at_once or games, seed, router_for) as runner,
        ):
            yield from runner.play(games)

    def payoffs(self, first: Contestant, side: str, second: Contestant, games: int) -> list[Payoff]:
        """Returns how each game went for the first contestant. If all were the very same game, it counts once."""
        log = EpisodeLog()
        payoffs = []
        checksums = set()
        for game in self.play(first, side, second, games, log=log):
            payoffs.append(self.sides.payoff(game.returns, side))
            checksums.add(_checksum(log.take(game)))
        if len(checksums) == 1:
            return payoffs[:1]
        return payoffs

    def records(self, first: Contestant, second: Contestant, games: int) -> dict[str, Record]:
        """Returns the first contestant's record from each side."""
        sides = self.sides
        records = {}
        for side in sides.names:
            played = self.play(first, side, second, games)
            records[side] = Record.of([sides.payoff(game.returns, side) for game in played])
        return records

    def has_stakes(self, games: int) -> bool:
        """Returns whether wins and losses vary in size. It plays at random, so all evaluations of a run agree."""
        sides = self.sides
        anyone = Contestant()
        with closing(self.play(anyone, "", anyone, max(games, _PROBING_GAMES), at_once=1)) as played:
            return has_stakes(sides.payoff(game.returns, sides.names[0]) for game in played)
