"""The adapter for envs with several agents, who may join, leave and act at any rate."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np

from reinforge.core.contract import ActionWriter, ObservationReader, SpaceViolation
from reinforge.core.contract.observations import is_omitted
from reinforge.core.contract.values import numbers_in, read_reward
from reinforge.core.errors import BrokenContract, EnvError, ReinforgeError
from reinforge.core.seeding import derive_seed
from reinforge.core.spaces import Array, Arrays
from reinforge.envs.adapter import (
    REPLAY_LIMIT,
    Adapter,
    Episode,
    NewAgent,
    Rows,
    StepResult,
    another_copy,
    concatenate,
    env_error,
    report_restarts,
    same_rows,
    set_attributes,
)
from reinforge.envs.multi.apis import Game, Turn, TurnGame
from reinforge.envs.multi.groups import AgentGroups


@dataclass(slots=True, eq=False)
class _AgentState:
    """An agent whose trajectory is in progress, with the location of its latest row."""

    agent: Any
    slot: int
    env_index: int
    group: int
    reward: float = 0.0
    """The reward that the agent has received since its latest row."""
    delivered: float = 0.0
    """The reward that was written in its latest row."""
    block: "_Block | None" = None
    row: int = 0


@dataclass(slots=True)
class _EnvState:
    """The state of one env's episode in progress."""

    index: int
    game: Game
    seed: int
    tick: int = 0
    turn: Turn = Turn({}, {})  # noqa: RUF009
    agents: dict[Any, _AgentState] = field(default_factory=dict)
    free_slots: list[int] = field(default_factory=list)
    ready: list[_AgentState] = field(default_factory=list)
    returns: dict[Any, float] = field(default_factory=dict)
    infos: dict[str, list[float]] = field(default_factory=dict)
    history: list[tuple[int, Sequence[Array], int]] = field(default_factory=list)
    """The actions so far. Each is stored as its agent group, its batch of actions and its row in that batch."""


class _Block:
    """A buffer for one agent group's rows in one step. Rows are copied at once, since an env may reuse its arrays."""

    def __init__(self, reader: ObservationReader, capacity: int, final: bool) -> None:
        self._reader, self._capacity, self._final = reader, capacity, final
        self.columns = reader.allocate(capacity)
        self.slots: list[int] = []
        self._sources: list[tuple[_AgentState, int, float, bool, Arrays | None]] = []

    def add(self, agent_state: _AgentState, tick: int, turn: Turn, terminated: bool = False) -> None:
        row = len(self.slots)
        if row == self._capacity:
            self.columns, self._capacity = concatenate([self.columns, self.columns]), 2 * row
        if (observation := turn.observations.get(agent_state.agent)) is not None:
            self._reader.write(self.columns, row, observation, turn.infos.get(agent_state.agent), self._final)
        elif (
            agent_state.block
            and self._final
            and (agent_state.agent not in turn.observations or is_omitted(None, terminated))
        ):
            self._reader.repeat(self.columns, row, agent_state.block.columns, agent_state.row)
        else:
            raise SpaceViolation("the observation is None")
        self.slots.append(agent_state.slot)
        self._sources.append((agent_state, tick, agent_state.reward, terminated, turn.view))
        agent_state.delivered, agent_state.reward = agent_state.reward, 0.0
        agent_state.block, agent_state.row = self, row

    def close(self) -> Arrays:
        (agents, ticks, rewards, terminated, views), self._sources = zip(*self._sources, strict=True), []
        columns = {name: column[: len(agents)] for name, column in self.columns.items()}
        try:
            self._reader.check(columns, self._final)
        except SpaceViolation as error:
            row = error.row or 0
            raise env_error(error, agents[row].env_index, ticks[row], str(agents[row].agent)) from None
        columns |= {"reward": np.array(rewards), "tick": np.array(ticks)}
        if views[0] is not None:
            columns |= concatenate(views)
        return columns | {"terminated": np.array(terminated)} if self._final else columns


@dataclass(slots=True)
class _StepEvents:
    """The rows and events that have been collected so far in one step."""

    blocks: dict[tuple[int, bool], _Block] = field(default_factory=dict)
    episodes: list[Episode] = field(default_factory=list)
    joined: list[NewAgent] = field(default_factory=list)


class MultiAgentEnvs(Adapter):
    """An adapter for multi-agent envs.

    Each episode has its own seed, so that it can be restored by replaying its actions. Rows have a `tick` column, which
    counts the steps taken so far in their episode.
    """

    def __init__(
        self, games: Sequence[Game], seeds: Sequence[int], first_env: int, with_state: bool, max_steps: int | None
    ) -> None:
        self.num_envs, self._first_env, self._max_steps = len(games), first_env, max_steps
        try:
            self._groups = AgentGroups(games[0], games[0].reset(seeds[0]), with_state)
        except ReinforgeError:
            raise
        except Exception as error:
            raise env_error(error, first_env, 0) from error
        self.readers, self.takes_turns = self._groups.readers, isinstance(games[0], TurnGame)
        self.agents = {str(agent): group for agent, group in self._groups.known.items()}
        self._writers = [ActionWriter(spec) for spec in self.groups]
        if self._groups.global_state is not None:
            for game in games:
                game.watch = partial(self._groups.global_state.read, game)
        self._ready: list[Rows | None] = [None] * len(self.readers)
        events = _StepEvents()
        self._env_states: list[_EnvState] = []
        for index, (game, seed) in enumerate(zip(games, seeds, strict=True)):
            try:
                self._env_states.append(self._begin(index, game, seed, events))
            except EnvError as error:
                if index and not isinstance(error, BrokenContract):
                    raise another_copy(error) from error.__cause__
                raise
        self._first = self._step_result(events, 0)

    def start(self) -> StepResult:
        return self._first

    def _begin(self, index: int, game: Game, seed: int, events: _StepEvents) -> _EnvState:
        env_state = _EnvState(index, game, seed)
        try:
            turn = game.reset(seed)
            if turn.over:
                raise SpaceViolation("the episode is over at its reset")
        except Exception as error:
            raise env_error(error, self._first_env + index, 0) from error
        self._record_turn(env_state, turn, events)
        return env_state

    def step(self, actions: Sequence[Sequence[Array]]) -> StepResult:
        by_row = [writer.split(batch) if batch else () for writer, batch in zip(self._writers, actions, strict=True)]
        events = _StepEvents()
        for index, env_state in enumerate(self._env_states):
            if env_state.tick < REPLAY_LIMIT:
                env_state.history += [(it.group, actions[it.group], it.row) for it in env_state.ready]
            if self._advance(env_state, {it.agent: by_row[it.group][it.row] for it in env_state.ready}, events):
                returns = {str(agent): earned for agent, earned in env_state.returns.items()}
                info = {name: fmean(values) for name, values in env_state.infos.items()}
                events.episodes.append(Episode(self._first_env + index, env_state.tick, returns, info=info))
                self._env_states[index] = self._begin(index, env_state.game, _next_seed(env_state), events)
        return self._step_result(events, self.num_envs)

    def _advance(self, env_state: _EnvState, actions: dict[Any, Any], events: _StepEvents) -> bool:
        """Steps one env, and returns whether its episode is over."""
        env_state.tick += 1
        try:
            turn = env_state.game.step(actions)
        except Exception as error:
            raise env_error(error, self._first_env + env_state.index, env_state.tick) from error
        if env_state.tick == self._max_steps and not turn.over:
            turn = turn._replace(over=True, terminated=False)
        self._record_turn(env_state, turn, events)
        return turn.over

    def _record_turn(self, env_state: _EnvState, turn: Turn, events: _StepEvents) -> None:
        """Records a turn: adds up the rewards, then writes the rows of agents that ended and of those that act next."""
        env_state.turn, agents, agent = turn, env_state.agents, None
        try:
            for agent, given in turn.rewards.items():
                reward = read_reward(given)
                env_state.returns[agent] = env_state.returns.get(agent, 0.0) + reward
                if agent in agents:
                    agents[agent].reward += reward
            ended = dict.fromkeys(agents, turn.terminated) | dict(turn.ended) if turn.over else turn.ended
            for agent, terminated in ended.items():
                # An agent that is already done when it first appears has no transition to learn from.
                if (agent_state := agents.pop(agent, None)) is not None:
                    self._block(events, agent_state.group, True).add(agent_state, env_state.tick, turn, terminated)
                    env_state.free_slots.append(agent_state.slot)
                    for name, value in numbers_in(turn.infos.get(agent)).items():
                        env_state.infos.setdefault(name, []).append(value)
            env_state.ready = []
            for agent in () if turn.over else turn.observations:
                if agent not in ended:
                    agent_state = agents.get(agent) or self._add_agent(env_state, agent, events)
                    self._block(events, agent_state.group, False).add(agent_state, env_state.tick, turn)
                    env_state.ready.append(agent_state)
        except Exception as error:
            raise env_error(error, self._first_env + env_state.index, env_state.tick, str(agent)) from error

    def _add_agent(self, env_state: _EnvState, agent: Any, events: _StepEvents) -> _AgentState:
        free = env_state.free_slots
        slot = free.pop() if free else len(env_state.agents) * self.num_envs + env_state.index
        env_index, group = self._first_env + env_state.index, self._groups.of(env_state.game, agent)
        events.joined.append(NewAgent(slot, env_index, str(agent), group))
        env_state.returns.setdefault(agent, 0.0)
        agent_state = env_state.agents[agent] = _AgentState(agent, slot, env_index, group)
        return agent_state

    def _block(self, events: _StepEvents, group: int, final: bool) -> _Block:
        if (block := events.blocks.get((group, final))) is None:
            before = self._ready[group]
            capacity = len(before.slot) if before else self.num_envs
            block = events.blocks[group, final] = _Block(self.readers[group], capacity, final)
        return block

    def _step_result(self, events: _StepEvents, steps: int) -> StepResult:
        ready: list[Rows | None] = [None] * len(self.readers)
        finished = []
        for (group, final), block in sorted(events.blocks.items(), key=lambda item: item[0]):
            if final:
                finished.append((group, Rows(np.array(block.slots), block.close())))
            else:
                # Passing the same array object tells the runner that it can reuse its routing of agents to policies.
                same = (before := self._ready[group]) is not None and before.slot.tolist() == block.slots
                ready[group] = Rows(before.slot if before and same else np.array(block.slots), block.close())
        self._ready = ready
        return StepResult(ready, steps, finished, events.episodes, events.joined)

    def configure(self, attributes: Mapping[str, Any]) -> None:
        for env_state in self._env_states:
            set_attributes(env_state.game.env, attributes)

    def state_dict(self) -> dict[str, Any]:
        return {"worlds": [self._saved(env_state) for env_state in self._env_states]}

    def _saved(self, env_state: _EnvState) -> dict[str, Any]:
        taken: list[list[list[Array]]] = [[] for _ in self.readers]
        for group, batch, row in env_state.history:
            taken[group].append([leaf[row] for leaf in batch])
        actions = [[np.stack(leaf) for leaf in zip(*rows, strict=True)] for rows in taken]
        return {"seed": env_state.seed, "tick": env_state.tick, "actions": actions, **_fingerprint(env_state)}

    def load_state_dict(self, state: Mapping[str, Any]) -> StepResult:
        events, lost = _StepEvents(), []
        for old, saved in zip(list(self._env_states), state["worlds"], strict=True):
            if (env_state := self._replay(old, saved)) is None:
                lost.append(self._first_env + old.index)
                seed = derive_seed(saved["seed"], "anew")
                self._env_states[old.index] = self._begin(old.index, old.game, seed, events)
                continue
            self._env_states[old.index] = env_state
            for agent_state in env_state.ready:
                agent_state.reward = agent_state.delivered
                self._block(events, agent_state.group, False).add(agent_state, env_state.tick, env_state.turn)
        report_restarts(len(lost), self.num_envs)
        return self._step_result(events, 0)._replace(lost=lost)

    def _replay(self, old: _EnvState, saved: Mapping[str, Any]) -> _EnvState | None:
        """Replays a saved episode and returns its state, or None if the replay does not reproduce it."""
        if saved["tick"] > REPLAY_LIMIT:
            return None
        batches = saved["actions"]
        queues = [
            deque(enumerate(it.split(batch) if batch else ())) for it, batch in zip(self._writers, batches, strict=True)
        ]
        try:
            env_state = self._begin(old.index, old.game, saved["seed"], _StepEvents())
            while env_state.tick < saved["tick"]:
                actions = {}
                for agent_state in env_state.ready:
                    row, actions[agent_state.agent] = queues[agent_state.group].popleft()
                    env_state.history.append((agent_state.group, batches[agent_state.group], row))
                if self._advance(env_state, actions, _StepEvents()):
                    return None
        except (EnvError, IndexError):
            # If the replay diverged, the env may reject the saved actions or need more of them.
            return None
        found = _fingerprint(env_state)
        same = found["returns"] == saved["returns"] and len(found["due"]) == len(saved["due"])
        return env_state if same and all(map(same_rows, found["due"], saved["due"])) else None

    def close(self) -> None:
        for env_state in self._env_states:
            if hasattr(env_state.game.env, "close"):
                env_state.game.env.close()


def _next_seed(env_state: _EnvState) -> int:
    """Returns the seed of the env's next episode.

    It is far from other envs' seeds, and much cheaper than `derive_seed`.
    """
    return (env_state.seed * 1_103_515_245 + 12_345) % 2**31


def _fingerprint(env_state: _EnvState) -> dict[str, Any]:
    """Returns the observations and returns that a replayed episode must reproduce."""
    ready = [
        {name: it[agent_state.row] for name, it in agent_state.block.columns.items()}
        for agent_state in env_state.ready
        if agent_state.block
    ]
    return {
        "due": [{name: np.asarray(value) for name, value in row.items()} for row in ready],
        "returns": list(env_state.returns.values()),
    }
