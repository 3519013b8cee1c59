"""The results of an evaluation."""

from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import fmean, pstdev
from typing import Any

import numpy as np

from reinforge.core import markup
from reinforge.core.errors import EnvError
from reinforge.envs import Episode
from reinforge.envs.infos import COST, final_columns, means, total_columns
from reinforge.multiagent.given_players import BASELINE
from reinforge.multiagent.matches import Record
from reinforge.players.uniform import RANDOM
from reinforge.spaces.leaves import Array
from reinforge.training.differences import Cost, Difference, figure
from reinforge.training.scoring import FINAL, TOTAL, Metric


def _mean_returns(episodes: list[Episode]) -> dict[str, float]:
    by_agent: dict[str, list[float]] = {}
    for episode in episodes:
        for agent, earned in episode.returns.items():
            by_agent.setdefault(agent, []).append(earned)
    return {agent: fmean(returns) for agent, returns in by_agent.items()}


@dataclass(frozen=True)
class Evaluation:
    """The results of playing whole episodes with a policy."""

    returns: list[float]
    """The return of each episode, summed over its agents."""
    lengths: list[int]
    """The number of steps in each episode."""
    by_agent: dict[str, float]
    """Each agent's mean return, over the episodes that it was in."""
    versus: dict[str, dict[str, Record]] = field(default_factory=dict)
    """In a competitive game, the results against `random`, each `snapshot STEPS` and each baseline, by seat."""
    info: dict[str, float] = field(default_factory=dict)
    """The mean of each number's final value, except that `cost` is the mean of its sums."""
    metric: str | None = None
    """The run's `evaluation.metric`."""
    has_stakes: bool = False
    """Whether this is a competitive game whose wins and losses vary in size, or that random play always draws."""
    finals: dict[str, Array] = field(default_factory=dict, compare=False, repr=False)
    """For each number in the infos, each episode's final value. If that is absent, it is 0 for a flag and else NaN."""
    totals: dict[str, Array] = field(default_factory=dict, compare=False, repr=False)
    """For each number in the infos, its sum over each episode."""
    agent_returns: dict[str, Array] = field(default_factory=dict, compare=False, repr=False)
    """Each agent's return in each episode, which is 0 where it was absent."""
    fixed_agents: tuple[str, ...] = ()
    """The agents that a script, a frozen policy or chance has played. Their returns do not count toward `score`."""
    own_totals: dict[str, Array] = field(default_factory=dict, compare=False, repr=False)
    """The same as `totals`, without the fixed agents. Constraints limit these."""
    own_finals: dict[str, Array] = field(default_factory=dict, compare=False, repr=False)
    """The same as `finals`, without the fixed agents. `metric` is read from these and `own_totals`."""
    gains: dict[str, Difference] = field(default_factory=dict)
    """How far the policy is ahead of each baseline, paired by episode. In a game it is the margin over a tie."""
    baselines: dict[str, "Evaluation"] = field(default_factory=dict, repr=False)
    """How each baseline did on the same episodes, unless this is a competitive game."""
    costs: dict[str, Cost] = field(default_factory=dict)
    """For each constraint, the `mean` sum of an episode, its upper confidence bound `high`, and the `limit`."""
    conversations: list[list[dict[str, Any]]] = field(default_factory=list, compare=False, repr=False)
    """If the actions are text, the messages of each episode."""

    @classmethod
    def of(cls, episodes: list[Episode], metric: str | None, is_fixed: Callable[[str], bool]) -> "Evaluation":
        skipped = sum(episode.was_skipped for episode in episodes)
        if skipped:
            raise EnvError(
                f"in {skipped} of the evaluation's {len(episodes)} episodes, the first observation left no room for an "
                "answer. Raise network.language_model.max_context, or leave those prompts out."
            )
        finals = final_columns([episode.finals for episode in episodes])
        totals = total_columns([episode.totals for episode in episodes])
        by_agent = _mean_returns(episodes)
        fixed = tuple(filter(is_fixed, by_agent))
        learning = [episode.without(fixed) for episode in episodes]
        return cls(
            returns=[sum(episode.returns.values()) for episode in episodes],
            lengths=[episode.length for episode in episodes],
            by_agent=by_agent,
            info=means(finals | {name: totals[name] for name in totals.keys() & {COST}}),
            metric=metric,
            finals=finals,
            totals=totals,
            fixed_agents=fixed,
            conversations=[episode.conversation for episode in episodes if episode.conversation],
            own_totals=total_columns([episode.totals for episode in learning]),
            own_finals=final_columns([episode.finals for episode in learning]),
            agent_returns={agent: np.array([own.returns.get(agent, 0.0) for own in episodes]) for agent in by_agent},
        )

    @property
    def mean_return(self) -> float:
        """The mean of `returns`."""
        return fmean(self.returns)

    @property
    def std_return(self) -> float:
        """The standard deviation of `returns`."""
        return pstdev(self.returns)

    @property
    def mean_length(self) -> float:
        """The mean of `lengths`."""
        return fmean(self.lengths)

    def _score_against(self, opponents: list[str]) -> float:
        return fmean(record.score for name in opponents for record in self.versus[name].values())

    def _return_against(self, opponents: list[str]) -> float:
        return fmean(record.mean_return for name in opponents for record in self.versus[name].values())

    @property
    def within_limits(self) -> bool:
        """Whether the whole 95% interval of each cost is within its limit."""
        return all(cost.is_within for cost in self.costs.values())

    @property
    def scores(self) -> Array:
        """Each episode's `metric` if that is set, and otherwise its return. The fixed agents count in neither."""
        if self.metric:
            return Metric.read(self.metric, self.totals | self.finals).scores(self.own_finals, self.own_totals)
        if not self.fixed_agents:
            return np.array(self.returns)
        # With a fixed opponent's return in it, the sum of a zero-sum game would always be 0.
        own = [returns for agent, returns in self.agent_returns.items() if agent not in self.fixed_agents]
        return sum(own, np.zeros(len(self.returns)))

    @property
    def _opponents(self) -> dict[str, list[str]]:
        """The names in `versus`, by their kind."""
        baselines = [name for name in self.gains if name in self.versus]
        others = [name for name in self.versus if name not in baselines]
        return {
            "baseline": baselines,
            "random": [name for name in self.versus if name == RANDOM],
            "snapshots": [name for name in others if name != RANDOM],
        }

    @property
    def score(self) -> float:
        """The figure that ranks policies: `metric` if it is set, and otherwise the mean return of the agents that
        learn. In a competitive game it is the score against the baselines or else against random, or the mean return
        if the game has stakes.
        """
        if self.metric or not self.versus:
            return fmean(self.scores.tolist())
        yardstick = self._opponents["baseline"] or [RANDOM]
        if self.has_stakes:
            return self._return_against(yardstick)
        return self._score_against(yardstick)

    def metrics(self) -> dict[str, float]:
        found = {"evaluation_return": self.mean_return, "evaluation_length": self.mean_length}
        found |= {f"evaluation_{FINAL}{name}": mean for name, mean in self.info.items()}
        found |= {f"evaluation_{TOTAL}{name}": mean for name, mean in means(self.totals).items()}
        if self.metric or self.fixed_agents:
            found["evaluation_score"] = self.score
        for label, opponents in self._opponents.items():
            if opponents:
                found[f"evaluation_vs_{label}"] = self._score_against(opponents)
            if opponents and self.has_stakes:
                found[f"evaluation_return_vs_{label}"] = self._return_against(opponents)
        for name, baseline in self.baselines.items():
            found[f"evaluation_baseline/{name}"] = baseline.score
        for name, gain in self.gains.items():
            found[f"evaluation_gain/{name}"] = gain.mean
            found[f"evaluation_gain_low/{name}"], found[f"evaluation_gain_high/{name}"] = gain.interval
        for name, cost in self.costs.items():
            found[f"evaluation_cost/{name}"] = cost.mean
            found[f"evaluation_cost_high/{name}"] = cost.high
            found[f"evaluation_limit/{name}"] = cost.limit
        if self.costs:
            found["evaluation_within_limits"] = int(self.within_limits)
        return found

    def verdict(self) -> list[str]:
        """Says how the policy compares with each baseline, and whether it keeps each limit."""
        unit = ""
        if self.versus:
            unit = "in return, " if self.has_stakes else "in its share of wins, "
        elif self.metric:
            unit = f"in {self.metric.removeprefix('-')}, "
        clauses = []
        for name, gain in self.gains.items():
            words = gain.in_words("the baseline" if name == BASELINE else name)
            clauses.append(f"{unit}it {words}")
        return clauses + [cost.in_words(name, len(self.returns)) for name, cost in self.costs.items()]

    def _repr_html_(self) -> str:
        cells: list[tuple[str, object]] = [("episodes", len(self.returns)), ("mean length", figure(self.mean_length))]
        # In a game, the returns are those of play against itself, which say nothing.
        if not self.versus:
            cells += [("mean return", figure(self.mean_return)), ("standard deviation", figure(self.std_return))]
            cells += [(f"{name}: mean return", figure(own.mean_return)) for name, own in self.baselines.items()]
        if len(self.by_agent) > 1 and not self.versus:
            cells += [(f"{agent}: mean return", figure(earned)) for agent, earned in self.by_agent.items()]
        for opponent, records in self.versus.items():
            cells += [(f"as {seat} against {opponent}", record) for seat, record in records.items()]
        parts: list[object] = [markup.table([], cells)]
        if self.gains or self.costs:
            parts.append(f"Verdict: {'; '.join(self.verdict())}.")
        columns = means(self.finals), means(self.totals)
        infos = [
            (name, *(figure(column[name]) if name in column else "" for column in columns))
            for name in columns[0] | columns[1]
        ]
        if infos:
            parts.append(markup.table(["Info, on average", "At an episode's end", "Summed over an episode"], infos))
        if not self.versus:
            samples = {"this player": self.returns} | {name: own.returns for name, own in self.baselines.items()}
            parts.append(markup.histograms(samples, "return"))
        return markup.block(*parts)
