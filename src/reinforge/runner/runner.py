"""Routes an adapter's rows to policies and their actions back."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from reinforge.envs import Adapter, Arrivals, Episode, Rows
from reinforge.envs.adapter import Life
from reinforge.runner.lane import Lane, Members, padding_for
from reinforge.spaces import Array, Arrays
from reinforge.steps import power_of_two
from reinforge.table import Table

logger = logging.getLogger("reinforge")


@dataclass
class Rollout:
    tables: dict[str, Table]
    """One for each learning policy that had rows."""
    episodes: list[Episode]
    steps: int


class _Route(NamedTuple):
    lane: Lane
    members: Members
    rows: Array | None
    """Which rows of the batch are this lane's; None for all."""

    def select(self, columns: Arrays) -> Arrays:
        return columns if self.rows is None else {name: it.take(self.rows, axis=0) for name, it in columns.items()}


class Runner:
    """`assign` names the lane of each agent that joins."""

    def __init__(self, env: Adapter, lanes: Mapping[str, Lane], assign: Callable[[Life], str]) -> None:
        self.env, self.lanes, self._assign = env, dict(lanes), assign
        self._lane_list = list(lanes.values())
        self._lane_numbers = {name: number for number, name in enumerate(lanes)}
        self._agent_numbers = {agent: number for number, agent in enumerate(env.agents)}
        self._streams = 0
        # By slot: stream (-1 if vacant), world, agent and lane.
        self._roster = np.full((env.worlds, 4), -1)
        self._casts: list[dict[str, str]] = [{} for _ in range(env.worlds)]
        self._routes: dict[int, tuple[Array, list[_Route]]] = {}
        self._episodes: list[Episode] = []
        self._due: Sequence[Rows | None] = ()
        self._receive(env.start())

    def collect(self, length: int) -> Rollout:
        """Steps every world `length` times."""
        steps = 0
        for _ in range(length):
            arrivals = self.env.step([self._act(kind, rows) for kind, rows in enumerate(self._due)])
            self._receive(arrivals)
            steps += arrivals.steps
        episodes, self._episodes = self._episodes, []
        return Rollout(self._cut(), episodes, steps)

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
        numbers = sorted(set(roster[:, 3].tolist())) if len(self._lane_list) > 1 else [0]
        routes = []
        for number in numbers:
            rows = np.flatnonzero(roster[:, 3] == number) if len(numbers) > 1 else None
            own, identity = (slots, roster[:, :3]) if rows is None else (slots[rows], roster[rows, :3])
            members = Members(own, identity, padding_for(len(own), self.env.worlds))
            routes.append(_Route(self._lane_list[number], members, rows))
        return routes

    def _receive(self, arrivals: Arrivals) -> None:
        for _, rows in arrivals.finished:
            for route in self._route(rows.slot):
                route.lane.finish(route.members, route.select(rows.columns))
            self._roster[rows.slot, 0] = -1
        for episode in arrivals.episodes:
            episode.policies, self._casts[episode.world] = self._casts[episode.world], {}
            self._episodes.append(episode)
        if arrivals.joined:
            self._admit(arrivals.joined)
        self._due = arrivals.due

    def _admit(self, lives: Sequence[Life]) -> None:
        if (missing := max(life.slot for life in lives) + 1 - len(self._roster)) > 0:
            self._roster = np.concatenate([self._roster, np.full((power_of_two(missing), 4), -1)])
        slots: dict[str, list[int]] = {}
        for life in lives:
            name = self._casts[life.world][life.agent] = self._assign(life)
            agent = self._agent_numbers.get(life.agent, -1)
            self._roster[life.slot] = self._streams, life.world, agent, self._lane_numbers[name]
            self._streams += 1
            slots.setdefault(name, []).append(life.slot)
        for name, own in slots.items():
            self.lanes[name].join(own)
        self._routes.clear()

    def _cut(self) -> dict[str, Table]:
        due: dict[Lane, list[tuple[Members, Arrays]]] = {lane: [] for lane in self._lane_list}
        for rows in filter(None, self._due):
            for route in self._route(rows.slot):
                due[route.lane].append((route.members, route.select(rows.columns)))
        tables = {name: lane.cut(due[lane], self._roster[:, 0]) for name, lane in self.lanes.items()}
        return {name: table for name, table in tables.items() if table is not None}

    def state_dict(self, episodes: bool = True) -> dict[str, Any]:
        """The `episodes` in progress can be saved only between rollouts."""
        return {
            "worlds": self.env.worlds,
            "env": self.env.state_dict() if episodes else None,
            "lanes": {name: lane.state_dict() for name, lane in self.lanes.items()},
            "streams": self._streams,
            "roster": self._roster,
            "casts": self._casts,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, lane in self.lanes.items():
            lane.load_state_dict(state["lanes"][name])
        self._streams, self._roster = state["streams"], state["roster"].copy()
        self._casts = [dict(cast) for cast in state["casts"]]
        self._routes.clear()
        if state["env"] is None:
            logger.warning("The run stopped within a rollout, so its episodes start anew.")
            self._roster[:, 0] = -1
        self._receive(self.env.start() if state["env"] is None else self.env.load_state_dict(state["env"]))
