"""Routes an adapter's rows to policies and their actions back."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Any, NamedTuple

import numpy as np

from reinforge.capture.named import power_of_two
from reinforge.core.errors import EnvError
from reinforge.core.spaces import Array, Arrays
from reinforge.data.table import Table
from reinforge.envs import Adapter, Arrivals, Episode, Rows
from reinforge.envs.adapter import Life
from reinforge.runner.policy_runner import Members, Player, padding_for

logger = logging.getLogger("reinforge")

_LONGEST_EPISODE = 200_000


@dataclass(slots=True)
class Stepping:
    since: float | None = None


STEPPING = Stepping()
"""Since when this process has been waiting for a step of its envs, for a health check from another thread."""


@dataclass
class Rollout:
    tables: dict[str, Table]
    """One for each learning policy that had rows."""
    episodes: list[Episode]
    steps: int


class Casting:
    """Who plays each agent: the name of a lane."""

    def __init__(self, lanes: Mapping[str, Player], name_of: Callable[[Life], str]) -> None:
        self.lanes, self._name_of = dict(lanes), name_of

    def assign(self, life: Life) -> str:
        return self._name_of(life)

    def ended(self, episode: Episode) -> None:
        """Called before any agent of the world's next episode is assigned."""

    def state_dict(self) -> dict[str, Any]:
        return {"lanes": {name: lane.state_dict() for name, lane in self.lanes.items()}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, lane in self.lanes.items():
            lane.load_state_dict(state["lanes"][name])


class _Route(NamedTuple):
    lane: Player
    members: Members
    rows: Array | None
    """Which rows of the batch are this lane's; None for all."""

    def select(self, columns: Arrays) -> Arrays:
        return columns if self.rows is None else {name: it.take(self.rows, axis=0) for name, it in columns.items()}


class Runner:
    """Streams are numbered from `first_stream`, which keeps those of several runners apart."""

    def __init__(self, env: Adapter, casting: Casting, first_stream: int = 0) -> None:
        self.env, self.casting = env, casting
        self._lane_list = list(casting.lanes.values())
        self._lane_numbers = {name: number for number, name in enumerate(casting.lanes)}
        self._agent_numbers = {agent: number for number, agent in enumerate(env.agents)}
        self._streams = first_stream
        # By slot: stream (-1 if vacant), world, agent, game and lane.
        self._roster = np.full((env.worlds, 5), -1)
        # By world: the game, which is its first stream, and who plays each agent.
        self._games: dict[int, tuple[int, dict[str, str]]] = {}
        self._routes: dict[int, tuple[Array, list[_Route]]] = {}
        self._episodes: list[Episode] = []
        self._due: Sequence[Rows | None] = ()
        self._receive(env.start())

    def collect(self, length: int) -> Rollout:
        """Steps every world `length` times."""
        steps = sum(self._step() for _ in range(length))
        episodes, self._episodes = self._episodes, []
        return Rollout(self._cut(), episodes, steps)

    def _step(self) -> int:
        actions = [self._act(kind, rows) for kind, rows in enumerate(self._due)]
        STEPPING.since = monotonic()
        arrivals = self.env.step(actions)
        STEPPING.since = None
        self._receive(arrivals)
        return arrivals.steps

    def _act(self, kind: int, rows: Rows | None) -> Sequence[Array]:
        if rows is None:
            return ()
        known = self._routes.get(kind)
        if known is None or known[0] is not rows.slot:
            known = self._routes[kind] = rows.slot, self._route(rows.slot)
        routes = known[1]
        if len(routes) == 1:
            return routes[0].lane.act(routes[0].members, rows.columns)
        actions = [route.lane.act(route.members, route.select(rows.columns)) for route in routes]
        order = np.concatenate([route.rows for route in routes]).argsort()
        return [np.concatenate(leaf)[order] for leaf in zip(*actions, strict=True)]

    def _route(self, slots: Array) -> list[_Route]:
        roster = self._roster.take(slots, axis=0)
        numbers = sorted(set(roster[:, 4].tolist())) if len(self._lane_list) > 1 else [0]
        routes = []
        for number in numbers:
            rows = np.flatnonzero(roster[:, 4] == number) if len(numbers) > 1 else None
            own, identity = (slots, roster[:, :4]) if rows is None else (slots[rows], roster[rows, :4])
            members = Members(own, identity, padding_for(len(own), self.env.worlds))
            routes.append(_Route(self._lane_list[number], members, rows))
        return routes

    def _receive(self, arrivals: Arrivals) -> None:
        for world in arrivals.lost:
            self._roster[self._roster[:, 1] == world, 0] = -1
            self._games.pop(world, None)
        for _, rows in arrivals.finished:
            for route in self._route(rows.slot):
                route.lane.finish(route.members, route.select(rows.columns))
            self._roster[rows.slot, 0] = -1
        for episode in arrivals.episodes:
            episode.game, episode.policies = self._games.pop(episode.world, (-1, {}))
            self.casting.ended(episode)
            self._episodes.append(episode)
        if arrivals.joined:
            self._admit(arrivals.joined)
        self._due = arrivals.due

    def _admit(self, lives: Sequence[Life]) -> None:
        if (missing := max(life.slot for life in lives) + 1 - len(self._roster)) > 0:
            self._roster = np.concatenate([self._roster, np.full((power_of_two(missing), 5), -1)])
        slots: dict[str, list[int]] = {}
        for life in lives:
            game, cast = self._games.setdefault(life.world, (self._streams, {}))
            name = cast[life.agent] = self.casting.assign(life)
            agent = self._agent_numbers.get(life.agent, -1)
            self._roster[life.slot] = self._streams, life.world, agent, game, self._lane_numbers[name]
            self._streams += 1
            slots.setdefault(name, []).append(life.slot)
        for name, own in slots.items():
            self.casting.lanes[name].join(own)
        self._routes.clear()

    def _cut(self) -> dict[str, Table]:
        due: dict[Player, list[tuple[Members, Arrays]]] = {lane: [] for lane in self._lane_list}
        for rows in filter(None, self._due):
            for route in self._route(rows.slot):
                due[route.lane].append((route.members, route.select(rows.columns)))
        tables = {name: lane.cut(due[lane], self._roster[:, 0]) for name, lane in self.casting.lanes.items()}
        return {name: table for name, table in tables.items() if table is not None}

    def play(self, episodes: int) -> Iterator[Episode]:
        """Each world plays a fixed share. Taking the first episodes to end would favour short ones."""
        owed = [len(range(world, episodes, self.env.worlds)) for world in range(self.env.worlds)]
        waited = 0
        while any(owed):
            waited += 1
            self._step()
            for episode in self._episodes:
                if owed[episode.world]:
                    owed[episode.world] -= 1
                    yield episode
                    waited = 0
            self._episodes.clear()
            if waited > _LONGEST_EPISODE and self.env.max_steps is None:
                raise EnvError(
                    f"an evaluation episode is still going after {_LONGEST_EPISODE:,} steps. If the task never ends, "
                    "set evaluation.max_steps, or --max-steps on the command."
                )

    def state_dict(self, episodes: bool = True) -> dict[str, Any]:
        """The `episodes` in progress can be saved only between rollouts."""
        return {
            "env": self.env.state_dict() if episodes else None,
            "casting": self.casting.state_dict(),
            "streams": self._streams,
            "roster": self._roster,
            "games": [[world, *game] for world, game in self._games.items()],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.casting.load_state_dict(state["casting"])
        self._streams, self._roster = state["streams"], state["roster"].copy()
        self._games = {world: (game, dict(cast)) for world, game, cast in state["games"]}
        self._routes.clear()
        if state["env"] is None:
            logger.warning("The run stopped within a rollout, so its episodes start anew.")
            self._receive(self.env.start()._replace(lost=list(self._games)))
        else:
            STEPPING.since = monotonic()
            arrivals = self.env.load_state_dict(state["env"])
            STEPPING.since = None
            self._receive(arrivals)
