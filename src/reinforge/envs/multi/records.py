"""What the multi-agent adapter keeps of its agents, its episodes and the rows of one step."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from reinforge.envs.adapter import NewAgent, Rows
from reinforge.envs.episodes import Episode, EpisodeLedger
from reinforge.envs.errors import env_error
from reinforge.envs.info_columns import InfoColumns
from reinforge.envs.infos import Numbers
from reinforge.envs.multi.apis import Game, Turn
from reinforge.envs.multi.late_rewards import LateRewards
from reinforge.envs.multi.unread_infos import UnreadInfos
from reinforge.spaces import ObservationReader, SpaceViolation
from reinforge.spaces.leaves import Array, Arrays, concatenate


@dataclass(slots=True, eq=False)
class AgentState:
    """An agent whose trajectory is in progress, with the location of its latest row."""

    agent: Any
    slot: int
    env_index: int
    group: int
    totals: Numbers
    """The sums of the agent's infos in this episode, which its ledger keeps up to date."""
    reward: float = 0.0
    """The reward that the agent has received since its latest row."""
    delivered: float = 0.0
    """The reward that was written in its latest row."""
    block: "Block | None" = None
    row: int = 0


@dataclass(slots=True)
class EnvState:
    """The state of one env's episode in progress."""

    index: int
    game: Game
    seed: int
    late: LateRewards
    own_generators: dict[str, Any]
    """The states that the env's own generators had before the reset."""
    tick: int = 0
    turn: Turn = Turn({}, {})  # noqa: RUF009
    agents: dict[Any, AgentState] = field(default_factory=dict)
    free_slots: list[int] = field(default_factory=list)
    ready: list[AgentState] = field(default_factory=list)
    ledgers: defaultdict[Any, EpisodeLedger] = field(default_factory=lambda: defaultdict(EpisodeLedger))
    """The ledger of each agent that has acted or got a reward."""
    unread: UnreadInfos = field(default_factory=UnreadInfos)
    finals: list[tuple[str, Numbers]] = field(default_factory=list)
    """The numbers in the last info of each trajectory that has ended."""
    history: list[tuple[int, Sequence[Array], int]] = field(default_factory=list)
    """The actions so far. Each is stored as its agent group, its batch of actions and its row in that batch."""


class Block:
    """A buffer for one agent group's rows in one step. Rows are copied at once, since an env may reuse its arrays."""

    def __init__(self, reader: ObservationReader, wanted: InfoColumns, capacity: int, final: bool) -> None:
        self._reader = reader
        self._wanted = wanted
        self._infos: list[Any] = []
        self._totals: list[Numbers] = []
        self._capacity = capacity
        self._final = final
        self.columns = reader.allocate(capacity)
        self.slots: list[int] = []
        self._sources: list[tuple[AgentState, int, float, bool, Arrays | None]] = []

    def add(self, agent_state: AgentState, tick: int, turn: Turn, terminated: bool = False) -> None:
        """Writes an agent's row, which takes the reward that the agent has received since its last one."""
        row = len(self.slots)
        if row == self._capacity:
            self.columns = concatenate([self.columns, self.columns])
            self._capacity = 2 * row
        observation = turn.observations.get(agent_state.agent)
        info = turn.infos.get(agent_state.agent)
        if self._final and agent_state.block:
            is_given = agent_state.agent in turn.observations
            if not (is_given and self._reader.write_final(self.columns, row, observation, info, terminated)):
                self._reader.repeat(self.columns, row, agent_state.block.columns, agent_state.row)
        elif observation is None:
            raise SpaceViolation("the observation is None")
        else:
            self._reader.write(self.columns, row, observation, info)
        self.slots.append(agent_state.slot)
        if self._wanted:
            self._infos.append(info)
            self._totals.append(dict(agent_state.totals))
        self._sources.append((agent_state, tick, agent_state.reward, terminated, turn.view))
        agent_state.delivered = agent_state.reward
        agent_state.reward = 0.0
        agent_state.block = self
        agent_state.row = row

    def close(self) -> Arrays:
        """Checks the rows, and returns them as columns [rows, ...] with their rewards, ticks and global states."""
        agents, ticks, rewards, terminated, views = zip(*self._sources, strict=True)
        self._sources = []
        columns = {name: column[: len(agents)] for name, column in self.columns.items()}
        if self._final:
            columns["terminated"] = np.array(terminated)
        try:
            self._reader.check(columns, self._final)
        except SpaceViolation as error:
            row = error.row or 0
            raise env_error(error, agents[row].env_index, ticks[row], str(agents[row].agent)) from None
        columns |= {"reward": np.array(rewards), "tick": np.array(ticks)}
        if self._wanted:
            columns |= self._wanted.spent(self._totals) | self._wanted.given(self._infos)
        if views[0] is not None:
            columns |= concatenate(views)
        return columns


@dataclass(slots=True)
class StepEvents:
    """The rows and events that have been collected so far in one step."""

    blocks: dict[tuple[int, bool], Block] = field(default_factory=dict)
    released: list[tuple[int, Rows]] = field(default_factory=list)
    """The final rows that have waited for late rewards, each with its agent group."""
    episodes: list[Episode] = field(default_factory=list)
    joined: list[NewAgent] = field(default_factory=list)
