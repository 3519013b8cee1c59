"""The adapter for envs with several agents, who may join, leave and act at any rate."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np

from reinforge.core.contract import ActionWriter, Breach, ObservationReader
from reinforge.core.contract.observations import is_omitted
from reinforge.core.contract.values import read_reward
from reinforge.core.errors import BrokenContract, EnvError, ReinforgeError
from reinforge.core.seeding import derive_seed
from reinforge.core.spaces import Array, Arrays
from reinforge.envs import adapter
from reinforge.envs.adapter import (
    Adapter,
    Arrivals,
    Episode,
    Life,
    Rows,
    another_copy,
    concatenate,
    env_error,
    same_rows,
)
from reinforge.envs.infos import numbers_in
from reinforge.envs.multi.apis import Game, Turn
from reinforge.envs.multi.groups import Kinds


@dataclass(slots=True, eq=False)
class _Seat:
    """A living agent, and where its latest row is."""

    agent: Any
    life: Life
    reward: float = 0.0
    """Since that row."""
    delivered: float = 0.0
    """In that row."""
    block: "_Block | None" = None
    row: int = 0


@dataclass(slots=True)
class _World:
    """One episode in progress."""

    index: int
    game: Game
    seed: int
    tick: int = 0
    turn: Turn = Turn({}, {})  # noqa: RUF009
    seats: dict[Any, _Seat] = field(default_factory=dict)
    free: list[int] = field(default_factory=list)
    due: list[_Seat] = field(default_factory=list)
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
        self._sources: list[tuple[_Seat, int, float, bool, Arrays | None]] = []

    def add(self, seat: _Seat, tick: int, turn: Turn, terminated: bool = False) -> None:
        row = len(self.slots)
        if row == self._room:
            self.columns, self._room = concatenate([self.columns, self.columns]), 2 * row
        if (observation := turn.observations.get(seat.agent)) is not None:
            self._reader.write(self.columns, row, observation, turn.infos.get(seat.agent), self._final)
        elif seat.block and self._final and (seat.agent not in turn.observations or is_omitted(None, terminated)):
            self._reader.repeat(self.columns, row, seat.block.columns, seat.row)
        else:
            raise Breach("the observation is None")
        self.slots.append(seat.life.slot)
        self._sources.append((seat, tick, seat.reward, terminated, turn.view))
        seat.delivered, seat.reward, seat.block, seat.row = seat.reward, 0.0, self, row

    def close(self) -> Arrays:
        (seats, ticks, rewards, terminated, views), self._sources = zip(*self._sources, strict=True), []
        columns = {name: column[: len(seats)] for name, column in self.columns.items()}
        try:
            self._reader.check(columns, self._final)
        except Breach as error:
            row = error.row or 0
            raise env_error(error, seats[row].life.world, ticks[row], seats[row].life.agent) from None
        columns |= {"reward": np.array(rewards), "tick": np.array(ticks)}
        if views[0] is not None:
            columns |= concatenate(views)
        return columns | {"terminated": np.array(terminated)} if self._final else columns


@dataclass(slots=True)
class _News:
    """What a step has brought so far."""

    blocks: dict[tuple[int, bool], _Block] = field(default_factory=dict)
    episodes: list[Episode] = field(default_factory=list)
    joined: list[Life] = field(default_factory=list)


class MultiAgentEnvs(Adapter):
    """Each episode has a seed of its own, so that it can be restored by replaying its actions.

    Rows have a `tick` column: the number of steps that their episode had taken.
    """

    def __init__(
        self, games: Sequence[Game], seeds: Sequence[int], first_world: int, with_state: bool, max_steps: int | None
    ) -> None:
        self.worlds, self._first_world, self._max_steps = len(games), first_world, max_steps
        try:
            self._kinds = Kinds(games[0], games[0].reset(seeds[0]), with_state)
        except ReinforgeError:
            raise
        except Exception as error:
            raise env_error(error, first_world, 0) from error
        self.readers = self._kinds.readers
        self.agents = {str(agent): kind for agent, kind in self._kinds.known.items()}
        self._writers = [ActionWriter(spec) for spec in self.kinds]
        if self._kinds.overview is not None:
            for game in games:
                game.watch = partial(self._kinds.overview.read, game)
        self._due: list[Rows | None] = [None] * len(self.readers)
        news = _News()
        self._worlds: list[_World] = []
        for index, (game, seed) in enumerate(zip(games, seeds, strict=True)):
            try:
                self._worlds.append(self._begin(index, game, seed, news))
            except EnvError as error:
                if index and not isinstance(error, BrokenContract):
                    raise another_copy(error) from error.__cause__
                raise
        self._first = self._deliver(news, 0)

    def start(self) -> Arrivals:
        return self._first

    def _begin(self, index: int, game: Game, seed: int, news: _News) -> _World:
        world = _World(index, game, seed)
        try:
            turn = game.reset(seed)
            if turn.over:
                raise Breach("the episode is over at its reset")
        except Exception as error:
            raise env_error(error, self._first_world + index, 0) from error
        self._take(world, turn, news)
        return world

    def step(self, actions: Sequence[Sequence[Array]]) -> Arrivals:
        members = [writer.split(batch) if batch else () for writer, batch in zip(self._writers, actions, strict=True)]
        news = _News()
        for world in self._worlds:
            if world.tick < adapter.REPLAY_LIMIT:
                world.history += [(seat.life.kind, actions[seat.life.kind], seat.row) for seat in world.due]
            if self._advance(world, {seat.agent: members[seat.life.kind][seat.row] for seat in world.due}, news):
                returns = {str(agent): earned for agent, earned in world.returns.items()}
                info = {name: fmean(values) for name, values in world.infos.items()}
                news.episodes.append(Episode(self._first_world + world.index, world.tick, returns, info=info))
                self._worlds[world.index] = self._begin(world.index, world.game, _next_seed(world), news)
        return self._deliver(news, self.worlds)

    def _advance(self, world: _World, actions: dict[Any, Any], news: _News) -> bool:
        """Whether the episode is over."""
        world.tick += 1
        try:
            turn = world.game.step(actions)
        except Exception as error:
            raise env_error(error, self._first_world + world.index, world.tick) from error
        if world.tick == self._max_steps and not turn.over:
            turn = turn._replace(over=True, terminated=False)
        self._take(world, turn, news)
        return turn.over

    def _take(self, world: _World, turn: Turn, news: _News) -> None:
        world.turn, seats, agent = turn, world.seats, None
        try:
            for agent, given in turn.rewards.items():
                reward = read_reward(given)
                world.returns[agent] = world.returns.get(agent, 0.0) + reward
                if agent in seats:
                    seats[agent].reward += reward
            ended = dict.fromkeys(seats, turn.terminated) | dict(turn.ended) if turn.over else turn.ended
            for agent, terminated in ended.items():
                # One that is already done when it appears has no transition to learn from.
                if (seat := seats.pop(agent, None)) is not None:
                    self._block(news, seat.life.kind, True).add(seat, world.tick, turn, terminated)
                    world.free.append(seat.life.slot)
                    for name, value in numbers_in(turn.infos.get(agent)).items():
                        world.infos.setdefault(name, []).append(value)
            world.due = []
            for agent in () if turn.over else turn.observations:
                if agent not in ended:
                    seat = seats.get(agent) or self._seat(world, agent, news)
                    self._block(news, seat.life.kind, False).add(seat, world.tick, turn)
                    world.due.append(seat)
        except Exception as error:
            raise env_error(error, self._first_world + world.index, world.tick, str(agent)) from error

    def _seat(self, world: _World, agent: Any, news: _News) -> _Seat:
        slot = world.free.pop() if world.free else len(world.seats) * self.worlds + world.index
        life = Life(slot, self._first_world + world.index, str(agent), self._kinds.of(world.game, agent))
        news.joined.append(life)
        world.returns.setdefault(agent, 0.0)
        seat = world.seats[agent] = _Seat(agent, life)
        return seat

    def _block(self, news: _News, kind: int, final: bool) -> _Block:
        if (block := news.blocks.get((kind, final))) is None:
            before = self._due[kind]
            room = len(before.slot) if before else self.worlds
            block = news.blocks[kind, final] = _Block(self.readers[kind], room, final)
        return block

    def _deliver(self, news: _News, steps: int) -> Arrivals:
        due: list[Rows | None] = [None] * len(self.readers)
        finished = []
        for (kind, final), block in sorted(news.blocks.items(), key=lambda item: item[0]):
            if final:
                finished.append((kind, Rows(np.array(block.slots), block.close())))
            else:
                # The very same array tells the runner that its routes still hold.
                same = (before := self._due[kind]) is not None and before.slot.tolist() == block.slots
                due[kind] = Rows(before.slot if before and same else np.array(block.slots), block.close())
        self._due = due
        return Arrivals(due, steps, finished, news.episodes, news.joined)

    def configure(self, attributes: Mapping[str, Any]) -> None:
        for world in self._worlds:
            adapter.set_attributes(world.game.env, attributes)

    def state_dict(self) -> dict[str, Any]:
        return {"worlds": [self._saved(world) for world in self._worlds]}

    def _saved(self, world: _World) -> dict[str, Any]:
        taken: list[list[list[Array]]] = [[] for _ in self.readers]
        for kind, batch, row in world.history:
            taken[kind].append([leaf[row] for leaf in batch])
        actions = [[np.stack(leaf) for leaf in zip(*rows, strict=True)] for rows in taken]
        return {"seed": world.seed, "tick": world.tick, "actions": actions, **_evidence(world)}

    def load_state_dict(self, state: Mapping[str, Any]) -> Arrivals:
        news, lost = _News(), []
        for old, saved in zip(list(self._worlds), state["worlds"], strict=True):
            if (world := self._replay(old, saved)) is None:
                lost.append(self._first_world + old.index)
                self._worlds[old.index] = self._begin(old.index, old.game, derive_seed(saved["seed"], "anew"), news)
                continue
            self._worlds[old.index] = world
            for seat in world.due:
                seat.reward = seat.delivered
                self._block(news, seat.life.kind, False).add(seat, world.tick, world.turn)
        adapter.report_restarts(len(lost), self.worlds)
        return self._deliver(news, 0)._replace(lost=lost)

    def _replay(self, old: _World, saved: Mapping[str, Any]) -> _World | None:
        """The world as it was saved, if the episode can be played again."""
        if saved["tick"] > adapter.REPLAY_LIMIT:
            return None
        batches = saved["actions"]
        queues = [
            deque(enumerate(it.split(batch) if batch else ())) for it, batch in zip(self._writers, batches, strict=True)
        ]
        try:
            world = self._begin(old.index, old.game, saved["seed"], _News())
            while world.tick < saved["tick"]:
                actions = {}
                for seat in world.due:
                    row, actions[seat.agent] = queues[seat.life.kind].popleft()
                    world.history.append((seat.life.kind, batches[seat.life.kind], row))
                if self._advance(world, actions, _News()):
                    return None
        except (EnvError, IndexError):  # An episode that went another way may refuse or outlast the saved actions.
            return None
        found = _evidence(world)
        same = found["returns"] == saved["returns"] and len(found["due"]) == len(saved["due"])
        return world if same and all(map(same_rows, found["due"], saved["due"])) else None

    def close(self) -> None:
        for world in self._worlds:
            if hasattr(world.game.env, "close"):
                world.game.env.close()


def _next_seed(world: _World) -> int:
    """Far from the seeds of other worlds, and much quicker to find than a derived one."""
    return (world.seed * 1_103_515_245 + 12_345) % 2**31


def _evidence(world: _World) -> dict[str, Any]:
    """What a replayed episode must arrive at."""
    due = [{name: it[seat.row] for name, it in seat.block.columns.items()} for seat in world.due if seat.block]
    return {
        "due": [{name: np.asarray(value) for name, value in row.items()} for row in due],
        "returns": list(world.returns.values()),
    }
