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
from reinforge.envs import adapter
from reinforge.envs.adapter import (
    Adapter,
    Episode,
    NewAgent,
    Rows,
    StepResult,
    another_copy,
    concatenate,
    env_error,
    same_rows,
)
from reinforge.envs.multi.apis import Game, Turn
from reinforge.envs.multi.groups import AgentGroups


@dataclass(slots=True, eq=False)
class _AgentState:
    """A living agent, and where its latest row is."""

    agent: Any
    identity: NewAgent
    reward: float = 0.0
    """Since that row."""
    delivered: float = 0.0
    """In that row."""
    block: "_Block | None" = None
    row: int = 0


@dataclass(slots=True)
class _EnvState:
    """One episode in progress."""

    index: int
    game: Game
    seed: int
    tick: int = 0
    turn: Turn = Turn({}, {})  # noqa: RUF009
    agents: dict[Any, _AgentState] = field(default_factory=dict)
    free: list[int] = field(default_factory=list)
    ready: list[_AgentState] = field(default_factory=list)
    returns: dict[Any, float] = field(default_factory=dict)
    infos: dict[str, list[float]] = field(default_factory=dict)
    history: list[tuple[int, Sequence[Array], int]] = field(default_factory=list)
    """Of each action so far: its kind, its batch and its row there."""


class _Block:
    """The rows of one kind in one step. Each is copied as it comes, since an env may reuse its arrays."""

    def __init__(self, reader: ObservationReader, room: int, final: bool) -> None:
        self._reader, self._room, self._final = reader, room, final
        self.columns = reader.allocate(room)
        self.slots: list[int] = []
        self._sources: list[tuple[_AgentState, int, float, bool, Arrays | None]] = []

    def add(self, living: _AgentState, tick: int, turn: Turn, terminated: bool = False) -> None:
        row = len(self.slots)
        if row == self._room:
            self.columns, self._room = concatenate([self.columns, self.columns]), 2 * row
        if (observation := turn.observations.get(living.agent)) is not None:
            self._reader.write(self.columns, row, observation, turn.infos.get(living.agent), self._final)
        elif living.block and self._final and (living.agent not in turn.observations or is_omitted(None, terminated)):
            self._reader.repeat(self.columns, row, living.block.columns, living.row)
        else:
            raise SpaceViolation("the observation is None")
        self.slots.append(living.identity.slot)
        self._sources.append((living, tick, living.reward, terminated, turn.view))
        living.delivered, living.reward, living.block, living.row = living.reward, 0.0, self, row

    def close(self) -> Arrays:
        (agents, ticks, rewards, terminated, views), self._sources = zip(*self._sources, strict=True), []
        columns = {name: column[: len(agents)] for name, column in self.columns.items()}
        try:
            self._reader.check(columns, self._final)
        except SpaceViolation as error:
            row = error.row or 0
            raise env_error(error, agents[row].identity.env_index, ticks[row], agents[row].identity.agent) from None
        columns |= {"reward": np.array(rewards), "tick": np.array(ticks)}
        if views[0] is not None:
            columns |= concatenate(views)
        return columns | {"terminated": np.array(terminated)} if self._final else columns


@dataclass(slots=True)
class _News:
    """What a step has brought so far."""

    blocks: dict[tuple[int, bool], _Block] = field(default_factory=dict)
    episodes: list[Episode] = field(default_factory=list)
    joined: list[NewAgent] = field(default_factory=list)


class MultiAgentEnvs(Adapter):
    """Each episode has a seed of its own, so that it can be restored by replaying its actions.

    Rows have a `tick` column: the number of steps that their episode had taken.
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
        self.readers = self._groups.readers
        self.agents = {str(agent): group for agent, group in self._groups.known.items()}
        self._writers = [ActionWriter(spec) for spec in self.groups]
        if self._groups.global_state is not None:
            for game in games:
                game.watch = partial(self._groups.global_state.read, game)
        self._ready: list[Rows | None] = [None] * len(self.readers)
        news = _News()
        self._states: list[_EnvState] = []
        for index, (game, seed) in enumerate(zip(games, seeds, strict=True)):
            try:
                self._states.append(self._begin(index, game, seed, news))
            except EnvError as error:
                if index and not isinstance(error, BrokenContract):
                    raise another_copy(error) from error.__cause__
                raise
        self._first = self._deliver(news, 0)

    def start(self) -> StepResult:
        return self._first

    def _begin(self, index: int, game: Game, seed: int, news: _News) -> _EnvState:
        env = _EnvState(index, game, seed)
        try:
            turn = game.reset(seed)
            if turn.over:
                raise SpaceViolation("the episode is over at its reset")
        except Exception as error:
            raise env_error(error, self._first_env + index, 0) from error
        self._take(env, turn, news)
        return env

    def step(self, actions: Sequence[Sequence[Array]]) -> StepResult:
        members = [writer.split(batch) if batch else () for writer, batch in zip(self._writers, actions, strict=True)]
        news = _News()
        for env in self._states:
            if env.tick < adapter.REPLAY_LIMIT:
                env.history += [
                    (living.identity.group, actions[living.identity.group], living.row) for living in env.ready
                ]
            if self._advance(
                env, {living.agent: members[living.identity.group][living.row] for living in env.ready}, news
            ):
                returns = {str(agent): earned for agent, earned in env.returns.items()}
                info = {name: fmean(values) for name, values in env.infos.items()}
                news.episodes.append(Episode(self._first_env + env.index, env.tick, returns, info=info))
                self._states[env.index] = self._begin(env.index, env.game, _next_seed(env), news)
        return self._deliver(news, self.num_envs)

    def _advance(self, env: _EnvState, actions: dict[Any, Any], news: _News) -> bool:
        """Whether the episode is over."""
        env.tick += 1
        try:
            turn = env.game.step(actions)
        except Exception as error:
            raise env_error(error, self._first_env + env.index, env.tick) from error
        if env.tick == self._max_steps and not turn.over:
            turn = turn._replace(over=True, terminated=False)
        self._take(env, turn, news)
        return turn.over

    def _take(self, env: _EnvState, turn: Turn, news: _News) -> None:
        env.turn, agents, agent = turn, env.agents, None
        try:
            for agent, given in turn.rewards.items():
                reward = read_reward(given)
                env.returns[agent] = env.returns.get(agent, 0.0) + reward
                if agent in agents:
                    agents[agent].reward += reward
            ended = dict.fromkeys(agents, turn.terminated) | dict(turn.ended) if turn.over else turn.ended
            for agent, terminated in ended.items():
                # One that is already done when it appears has no transition to learn from.
                if (living := agents.pop(agent, None)) is not None:
                    self._block(news, living.identity.group, True).add(living, env.tick, turn, terminated)
                    env.free.append(living.identity.slot)
                    for name, value in numbers_in(turn.infos.get(agent)).items():
                        env.infos.setdefault(name, []).append(value)
            env.ready = []
            for agent in () if turn.over else turn.observations:
                if agent not in ended:
                    living = agents.get(agent) or self._admit(env, agent, news)
                    self._block(news, living.identity.group, False).add(living, env.tick, turn)
                    env.ready.append(living)
        except Exception as error:
            raise env_error(error, self._first_env + env.index, env.tick, str(agent)) from error

    def _admit(self, env: _EnvState, agent: Any, news: _News) -> _AgentState:
        slot = env.free.pop() if env.free else len(env.agents) * self.num_envs + env.index
        identity = NewAgent(slot, self._first_env + env.index, str(agent), self._groups.of(env.game, agent))
        news.joined.append(identity)
        env.returns.setdefault(agent, 0.0)
        living = env.agents[agent] = _AgentState(agent, identity)
        return living

    def _block(self, news: _News, group: int, final: bool) -> _Block:
        if (block := news.blocks.get((group, final))) is None:
            before = self._ready[group]
            room = len(before.slot) if before else self.num_envs
            block = news.blocks[group, final] = _Block(self.readers[group], room, final)
        return block

    def _deliver(self, news: _News, steps: int) -> StepResult:
        ready: list[Rows | None] = [None] * len(self.readers)
        finished = []
        for (group, final), block in sorted(news.blocks.items(), key=lambda item: item[0]):
            if final:
                finished.append((group, Rows(np.array(block.slots), block.close())))
            else:
                # The very same array tells the runner that its routes still hold.
                same = (before := self._ready[group]) is not None and before.slot.tolist() == block.slots
                ready[group] = Rows(before.slot if before and same else np.array(block.slots), block.close())
        self._ready = ready
        return StepResult(ready, steps, finished, news.episodes, news.joined)

    def configure(self, attributes: Mapping[str, Any]) -> None:
        for env in self._states:
            adapter.set_attributes(env.game.env, attributes)

    def state_dict(self) -> dict[str, Any]:
        return {"worlds": [self._saved(env) for env in self._states]}

    def _saved(self, env: _EnvState) -> dict[str, Any]:
        taken: list[list[list[Array]]] = [[] for _ in self.readers]
        for group, batch, row in env.history:
            taken[group].append([leaf[row] for leaf in batch])
        actions = [[np.stack(leaf) for leaf in zip(*rows, strict=True)] for rows in taken]
        return {"seed": env.seed, "tick": env.tick, "actions": actions, **_evidence(env)}

    def load_state_dict(self, state: Mapping[str, Any]) -> StepResult:
        news, lost = _News(), []
        for old, saved in zip(list(self._states), state["worlds"], strict=True):
            if (env := self._replay(old, saved)) is None:
                lost.append(self._first_env + old.index)
                self._states[old.index] = self._begin(old.index, old.game, derive_seed(saved["seed"], "anew"), news)
                continue
            self._states[old.index] = env
            for living in env.ready:
                living.reward = living.delivered
                self._block(news, living.identity.group, False).add(living, env.tick, env.turn)
        adapter.report_restarts(len(lost), self.num_envs)
        return self._deliver(news, 0)._replace(lost=lost)

    def _replay(self, old: _EnvState, saved: Mapping[str, Any]) -> _EnvState | None:
        """The world as it was saved, if the episode can be played again."""
        if saved["tick"] > adapter.REPLAY_LIMIT:
            return None
        batches = saved["actions"]
        queues = [
            deque(enumerate(it.split(batch) if batch else ())) for it, batch in zip(self._writers, batches, strict=True)
        ]
        try:
            env = self._begin(old.index, old.game, saved["seed"], _News())
            while env.tick < saved["tick"]:
                actions = {}
                for living in env.ready:
                    row, actions[living.agent] = queues[living.identity.group].popleft()
                    env.history.append((living.identity.group, batches[living.identity.group], row))
                if self._advance(env, actions, _News()):
                    return None
        except (EnvError, IndexError):  # An episode that went another way may refuse or outlast the saved actions.
            return None
        found = _evidence(env)
        same = found["returns"] == saved["returns"] and len(found["due"]) == len(saved["due"])
        return env if same and all(map(same_rows, found["due"], saved["due"])) else None

    def close(self) -> None:
        for env in self._states:
            if hasattr(env.game.env, "close"):
                env.game.env.close()


def _next_seed(env: _EnvState) -> int:
    """Far from the seeds of other worlds, and much quicker to find than a derived one."""
    return (env.seed * 1_103_515_245 + 12_345) % 2**31


def _evidence(env: _EnvState) -> dict[str, Any]:
    """What a replayed episode must arrive at."""
    ready = [
        {name: it[living.row] for name, it in living.block.columns.items()} for living in env.ready if living.block
    ]
    return {
        "due": [{name: np.asarray(value) for name, value in row.items()} for row in ready],
        "returns": list(env.returns.values()),
    }
