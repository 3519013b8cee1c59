"""The sides of a competitive game, and how a game went for each."""

import math
from collections.abc import Collection, Iterable, Mapping
from statistics import fmean
from typing import NamedTuple

from reinforge.core.errors import SettingsError
from reinforge.core.settings import suggestion
from reinforge.multiagent.policy_map import stem_of

Teams = tuple[tuple[str, ...], ...]
"""The agents of each side."""
_DECIDED_GAMES = 30


class Payoff(NamedTuple):
    """How one game went for one side. A side's return is the mean of its agents'."""

    earned: float
    margin: float
    """Its return less that of the best other side."""
    others: float
    """The mean return of the other sides."""
    even: float = 0.5
    """The mean `outcome` of all sides, which is what a player can expect among its equals."""

    @property
    def outcome(self) -> float:
        """1 for a win, 0.5 for a draw and 0 for a loss."""
        return 0.5 if self.margin == 0 else float(self.margin > 0)


def has_stakes(payoffs: Iterable[Payoff]) -> bool:
    """Returns whether wins and losses vary in size, so that counting them says little. It stops once they do."""
    sizes = (abs(payoff.margin) for payoff in payoffs if payoff.margin)
    first = next(sizes, 0.0)
    return any(not math.isclose(size, first, rel_tol=1e-6) for size in sizes)


def _is_tie(first: float, second: float) -> bool:
    """The mean of a larger team, or the same rewards in another order, may be rounded differently."""
    return math.isclose(first, second, rel_tol=1e-12, abs_tol=1e-12)


def _by_name(agents: Collection[str]) -> dict[str, list[str]]:
    """Agents with the same name but for its number are a team, unless that goes for all of them."""
    by_stem: dict[str, list[str]] = {}
    for agent in agents:
        by_stem.setdefault(stem_of(agent), []).append(agent)
    if len(by_stem) > 1:
        return by_stem
    return {agent: [agent] for agent in agents}


def _check_teams(teams: Teams, agents: Collection[str]) -> None:
    named = [agent for team in teams for agent in team]
    for agent in named:
        if agent not in agents:
            raise SettingsError(f"self_play.sides: the env has no agent '{agent}'. {suggestion(agent, agents)}")
    for agent in agents:
        if named.count(agent) != 1:
            raise SettingsError(f"self_play.sides: {agent} should be on one side, but is on {named.count(agent)}")


class Sides:
    """The sides of a competitive game. Without `teams`, they follow from the agents' names."""

    def __init__(self, agents: Collection[str], teams: Teams | None = None) -> None:
        by_name = _by_name(agents)
        self._members = by_name
        if teams is not None:
            _check_teams(teams, agents)
            names = {frozenset(members): name for name, members in by_name.items()}
            self._members = {names.get(frozenset(team), "+".join(team)): list(team) for team in teams}
        self._of_agent = {agent: name for name, members in self._members.items() for agent in members}
        self._by_stem = {name: self._of_agent[members[0]] for name, members in by_name.items()}
        self.names = list(self._members)

    @property
    def teams(self) -> Teams:
        return tuple(map(tuple, self._members.values()))

    def of(self, agent: str) -> str:
        """Returns an agent's side. One that was not known in advance is on the side of its name without the number."""
        side = self._of_agent.get(agent) or self._by_stem.get(stem_of(agent))
        if side is None:
            raise SettingsError(
                f"{agent} is on none of the sides {', '.join(self.names)}. A contest needs fixed names."
            )
        return side

    def joined_by_payoffs(self, games: Iterable[Mapping[str, float]]) -> "Sides":
        """Returns the sides after joining those that have the same return in all these games, as partners do."""
        partners = [self.names]
        decided = 0
        for returns in games:
            earned = {name: self.payoff(returns, name).earned for name in self.names}
            if len(set(earned.values())) > 1:
                decided += 1
            split: list[list[str]] = []
            for group in partners:
                by_return: dict[float, list[str]] = {}
                for name in group:
                    by_return.setdefault(earned[name], []).append(name)
                split += by_return.values()
            partners = split
            if len(partners) == len(self.names) or decided == _DECIDED_GAMES:
                break
        # Among few results, the losers of a game for several may be the same by chance.
        if decided < _DECIDED_GAMES:
            return self
        teams = tuple(tuple(agent for name in group for agent in self._members[name]) for group in partners)
        return Sides(self._of_agent, teams)

    def payoff(self, returns: Mapping[str, float], side: str) -> Payoff:
        """Returns how a game with these returns of the agents went for one side."""
        earned: dict[str, list[float]] = {}
        for agent, value in returns.items():
            earned.setdefault(self.of(agent), []).append(value)
        means = {name: sum(values) / len(values) for name, values in earned.items()}
        own = means.pop(side, 0.0)
        others = list(means.values()) or [0.0]
        margin = 0.0 if _is_tie(own, max(others)) else own - max(others)
        everyone = [own, *others]
        leaders = sum(_is_tie(value, max(everyone)) for value in everyone)
        points = 1 if leaders == 1 else leaders / 2
        return Payoff(own, margin, fmean(others), points / len(everyone))
