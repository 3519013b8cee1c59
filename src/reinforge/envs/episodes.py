"""Finished episodes, and the ledgers in which adapters count the returns, lengths and infos of those in progress."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from reinforge.envs.info import ONLY_AGENT
from reinforge.envs.infos import COST, BatchTotals, Numbers, add_info, final_columns, means, total_columns
from reinforge.spaces.leaves import Array


@dataclass(slots=True)
class Episode:
    """A finished episode: the index of its env (`world`), its length in steps, and each agent's return."""

    world: int
    length: int
    returns: dict[str, float]
    policies: dict[str, str] = field(default_factory=dict)
    """The policy that played each agent, filled in by the runner."""
    game: int = -1
    """The value of the `game` column in this episode's rows, filled in by the runner."""
    finals: dict[str, float] = field(default_factory=dict)
    """The numbers in the final info, averaged over agents. One that does not apply is NaN."""
    totals: dict[str, float] = field(default_factory=dict)
    """The sum of each number over the infos of all steps, averaged over agents."""
    conversation: list[dict[str, Any]] = field(default_factory=list)
    """If the actions are text, all messages. One of the assistant that the env gave has a `weight` of 0."""
    tokens: int = 0
    """The number of tokens that a language model wrote."""
    agent_totals: dict[str, Numbers] = field(default_factory=dict)
    """With several agents, each one's own `totals`."""
    agent_finals: Sequence[tuple[str, Numbers]] = ()
    """With several agents, the agent and the last numbers of each trajectory."""

    def totals_without(self, agents: Collection[str]) -> Numbers:
        """Returns the `totals`, averaged over all agents but these."""
        if not agents:
            return self.totals
        return means(total_columns([own for agent, own in self.agent_totals.items() if agent not in agents]))

    def without(self, agents: Collection[str]) -> "Episode":
        """Returns the episode with its `finals` and `totals` averaged over all agents but these."""
        if not agents:
            return self
        finals = means(final_columns([own for agent, own in self.agent_finals if agent not in agents]))
        return replace(self, finals=finals, totals=self.totals_without(agents))

    @property
    def info(self) -> dict[str, float]:
        """The numbers in the final info, except that `cost` is the sum over the episode."""
        numbers = {name: value for name, value in self.finals.items() if not math.isnan(value)}
        if COST in self.totals:
            return numbers | {COST: self.totals[COST]}
        return numbers

    @property
    def was_skipped(self) -> bool:
        """Whether its first observation was too long for the language model, so that its return means nothing."""
        return bool(self.conversation) and not self.length


@dataclass(slots=True)
class EpisodeLedger:
    """Counts what one agent gets in one episode."""

    length: int = 0
    earned: float = 0.0
    totals: Numbers = field(default_factory=dict)

    def add(self, reward: float, info: Any) -> None:
        """Counts one step."""
        self.length += 1
        self.earned += reward
        if info:
            add_info(self.totals, info)

    def episode(self, env_index: int, finals: Numbers) -> Episode:
        """Returns the episode of an env in which this is the only agent. `finals` has the numbers of its last info."""
        return Episode(env_index, self.length, {ONLY_AGENT: self.earned}, finals=finals, totals=self.totals)


class BatchLedger:
    """The ledgers of one agent in each env, for envs whose steps come as one batch."""

    def __init__(self, num_envs: int) -> None:
        self._lengths = np.zeros(num_envs, np.int64)
        self.earned = np.zeros(num_envs)
        self.totals = BatchTotals(num_envs)

    def add(self, rewards: Array, idle: Array | None = None) -> None:
        """Counts one step with these rewards [envs], except in the envs whose indices are `idle`."""
        self.earned += rewards
        self._lengths += 1
        if idle is not None:
            self._lengths[idle] -= 1

    def take(self, index: int) -> EpisodeLedger:
        """Returns the ledger of one env's episode, and starts that of its next one."""
        ledger = EpisodeLedger(int(self._lengths[index]), float(self.earned[index]), self.totals.take(index))
        self._lengths[index] = 0
        self.earned[index] = 0
        return ledger


def joint_episode(
    env_index: int, length: int, ledgers: Mapping[Any, EpisodeLedger], finals: Sequence[tuple[str, Numbers]]
) -> Episode:
    """Returns an episode of several agents, given each one's ledger and the last numbers of each trajectory."""
    episode = Episode(env_index, length, {str(agent): ledger.earned for agent, ledger in ledgers.items()})
    # An agent that only got rewards would pull the means toward 0.
    episode.agent_totals = {str(agent): own.totals for agent, own in ledgers.items() if own.length or own.totals}
    episode.agent_finals = tuple(finals)
    episode.finals = means(final_columns([own for _, own in finals]))
    episode.totals = means(total_columns(list(episode.agent_totals.values())))
    return episode
