"""The runner passes an env adapter's observations to the players, and their actions back."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Any, NamedTuple

import numpy as np

from reinforge.capture.named import engine_of, power_of_two
from reinforge.collect.policy_player import AgentBatch, Player, padding_for
from reinforge.core.errors import EnvError
from reinforge.data.table import Table
from reinforge.envs import Adapter, Episode, Rows, StepResult
from reinforge.envs.adapter import NewAgent
from reinforge.envs.stepping import STEPPING
from reinforge.spaces.leaves import Array, Arrays

logger = logging.getLogger("reinforge")

_LONGEST_EPISODE = 200_000
# These are the columns of the array that describes each agent slot. A vacant slot has the trajectory id -1.
TRAJECTORY, ENV, AGENT, EPISODE, PLAYER = range(5)


@dataclass
class Rollout:
    tables: dict[str, Table]
    """The table of each learning policy that had rows."""
    episodes: list[Episode]
    steps: int


class PolicyRouter:
    """Decides which player acts for each agent."""

    def __init__(self, players: Mapping[str, Player], name_of: Callable[[NewAgent], str]) -> None:
        self.players, self._name_of = dict(players), name_of

    def assign(self, new: NewAgent) -> str:
        return self._name_of(new)

    def ended(self, episode: Episode) -> None:
        """Is called when an episode ends, before any agent of that env's next episode is assigned."""

    def state_dict(self) -> dict[str, Any]:
        # Stored keys never change, so the players are saved as "lanes".
        return {"lanes": {name: player.state_dict() for name, player in self.players.items()}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, player in self.players.items():
            player.load_state_dict(state["lanes"][name])


class _Route(NamedTuple):
    player: Player
    agents: AgentBatch
    rows: Array | None
    """The rows of the batch that are this player's, or None for all."""

    def select(self, columns: Arrays) -> Arrays:
        return columns if self.rows is None else {name: it.take(self.rows, axis=0) for name, it in columns.items()}


class Runner:
    """Steps a batch of envs. Trajectory ids start at `first_trajectory`, so that several runners never share one."""

    def __init__(self, env: Adapter, router: PolicyRouter, first_trajectory: int = 0) -> None:
        self.env, self.router = env, router
        self._player_list = list(router.players.values())
        self._player_numbers = {name: number for number, name in enumerate(router.players)}
        self._agent_numbers = {agent: number for number, agent in enumerate(env.agents)}
        self._next_trajectory = first_trajectory
        self._slots = np.full((env.num_envs, 5), -1)
        # Each env has an episode id, which is the id of its first trajectory, and the name of each agent's player.
        self._in_progress: dict[int, tuple[int, dict[str, str]]] = {}
        self._routes: dict[int, tuple[Array, list[_Route]]] = {}
        self._episodes: list[Episode] = []
        self._ready: Sequence[Rows | None] = ()
        # What the envs kept at the last checkpoint. After a failure, their own state might make them fail again.
        self._lasting: list[Any] = []
        self.round = 0
        """The number of the next round, if the envs play in rounds."""
        self._receive(env.start())

    @property
    def engine(self) -> str:
        return engine_of(self._player_list)

    @property
    def ready_bytes(self) -> int:
        """The size of the rows that wait for an action."""
        return sum(column.nbytes for rows in self._ready if rows for column in rows.columns.values())

    def collect(self, length: int) -> Rollout:
        """Steps every env `length` times."""
        steps = 0
        while length:
            each, total = self._advance(length)
            length, steps = length - each, steps + total
        episodes, self._episodes = self._episodes, []
        return Rollout(self._flush(), episodes, steps)

    def _advance(self, most: int) -> tuple[int, int]:
        """Steps the envs at least once. It returns how often, and the number of env steps that this gave."""
        return 1, self._step()

    def _step(self) -> int:
        if self.env.plays_in_rounds and not any(self._ready):
            self._receive(self.env.next_round(self.round))
            self.round += 1
        actions = [self._act(group, rows) for group, rows in enumerate(self._ready)]
        result = STEPPING.step(self.env, actions)
        self._receive(result)
        return result.steps

    def _act(self, group: int, rows: Rows | None) -> Sequence[Array]:
        if rows is None:
            return ()
        routes = self._routes_for(group, rows)
        if len(routes) == 1:
            return routes[0].player.act(routes[0].agents, rows.columns)
        actions = [route.player.act(route.agents, route.select(rows.columns)) for route in routes]
        order = np.concatenate([route.rows for route in routes]).argsort()
        return [np.concatenate(leaf)[order] for leaf in zip(*actions, strict=True)]

    def _routes_for(self, group: int, rows: Rows) -> list[_Route]:
        known = self._routes.get(group)
        if known is None or known[0] is not rows.slot:
            known = self._routes[group] = rows.slot, self._route(rows.slot)
        return known[1]

    def _route(self, slots: Array) -> list[_Route]:
        agent_slots = self._slots.take(slots, axis=0)
        numbers = sorted(set(agent_slots[:, PLAYER].tolist())) if len(self._player_list) > 1 else [0]
        routes = []
        for number in numbers:
            rows = np.flatnonzero(agent_slots[:, PLAYER] == number) if len(numbers) > 1 else None
            own, identity = (
                (slots, agent_slots[:, :PLAYER]) if rows is None else (slots[rows], agent_slots[rows, :PLAYER])
            )
            agents = AgentBatch(own, identity, padding_for(len(own), self.env.num_envs))
            routes.append(_Route(self._player_list[number], agents, rows))
        return routes

    def _receive(self, result: StepResult) -> None:
        for env_index in result.lost:
            self._slots[self._slots[:, ENV] == env_index, TRAJECTORY] = -1
            self._in_progress.pop(env_index, None)
        for _, rows in result.finished:
            for route in self._route(rows.slot):
                route.player.finish(route.agents, route.select(rows.columns))
            self._slots[rows.slot, TRAJECTORY] = -1
        for episode in result.episodes:
            episode.game, episode.policies = self._in_progress.pop(episode.world, (-1, {}))
            self.router.ended(episode)
            self._episodes.append(episode)
        if result.joined:
            self._admit(result.joined)
        self._ready = result.ready

    def _admit(self, joined: Sequence[NewAgent]) -> None:
        if (missing := max(new.slot for new in joined) + 1 - len(self._slots)) > 0:
            self._slots = np.concatenate([self._slots, np.full((power_of_two(missing), 5), -1)])
        slots: dict[str, list[int]] = {}
        for new in joined:
            game, played_by = self._in_progress.setdefault(new.env_index, (self._next_trajectory, {}))
            name = played_by[new.agent] = self.router.assign(new)
            agent = self._agent_numbers.get(new.agent, -1)
            self._slots[new.slot] = self._next_trajectory, new.env_index, agent, game, self._player_numbers[name]
            self._next_trajectory += 1
            slots.setdefault(name, []).append(new.slot)
        for name, own in slots.items():
            self.router.players[name].join(own)
        self._routes.clear()

    def _flush(self) -> dict[str, Table]:
        ready: dict[Player, list[tuple[AgentBatch, Arrays]]] = {player: [] for player in self._player_list}
        for group, rows in enumerate(self._ready):
            if rows is not None:
                for route in self._routes_for(group, rows):
                    ready[route.player].append((route.agents, route.select(rows.columns)))
        tables = {
            name: player.flush(ready[player], self._slots[:, TRAJECTORY])
            for name, player in self.router.players.items()
        }
        return {name: table for name, table in tables.items() if table is not None}

    def play(self, episodes: int) -> Iterator[Episode]:
        """Yields whole episodes. Each env plays a fixed number, as taking the first to end would favour short ones."""
        owed = [len(range(env_index, episodes, self.env.num_envs)) for env_index in range(self.env.num_envs)]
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
        """Returns the runner's state. The `episodes` in progress can be saved only between rollouts."""
        if episodes:
            self._lasting = self.env.lasting_state()
        # Stored keys never change, so the router is saved as "casting" and the agent slots as "roster".
        return {
            "env": self.env.state_dict() if episodes else None,
            "lasting": [] if episodes else self._lasting,
            "casting": self.router.state_dict(),
            "streams": self._next_trajectory,
            "roster": self._slots,
            "games": [[env_index, *game] for env_index, game in self._in_progress.items()],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.router.load_state_dict(state["casting"])
        self._next_trajectory, self._slots = state["streams"], state["roster"].copy()
        self._in_progress = {env_index: (game, dict(played_by)) for env_index, game, played_by in state["games"]}
        self._routes.clear()
        if state["env"] is None:
            logger.warning("The run stopped within a rollout, so its episodes start anew.")
            self.env.restore_lasting_state(state.get("lasting", ()))
            self._receive(self.env.start()._replace(lost=list(self._in_progress)))
        else:
            STEPPING.since = monotonic()
            result = self.env.load_state_dict(state["env"])
            STEPPING.since = None
            self._receive(result)
        self._lasting = self.env.lasting_state()
