"""Keeps track of who is in each agent slot, and numbers the trajectories and episodes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from reinforge.capture.named import power_of_two
from reinforge.collect.player import AgentBatch, Player, padding_for
from reinforge.collect.router import PolicyRouter
from reinforge.envs import EnvInfo, Episode, Rows
from reinforge.envs.adapter import NewAgent
from reinforge.spaces.leaves import Array, Arrays

# These are the columns of the array that describes each slot. The first four are a row's identity.
_TRAJECTORY, _ENV, _AGENT, _EPISODE, _PLAYER = range(5)
_VACANT = -1


class Route(NamedTuple):
    """The rows of a batch that go to one player."""

    player: Player
    agents: AgentBatch
    rows: Array | None
    """The places of those rows in the batch, or None for all."""

    def select(self, columns: Arrays) -> Arrays:
        """Returns this player's rows of the batch's columns."""
        if self.rows is None:
            return columns
        return {name: column.take(self.rows, axis=0) for name, column in columns.items()}


class AgentSlots:
    """Has each slot's trajectory, env, agent, episode and player. An episode's id is that of its first trajectory."""

    def __init__(self, env: EnvInfo, router: PolicyRouter, first_trajectory: int) -> None:
        self._num_envs = env.num_envs
        self._router = router
        self._players = list(router.players.values())
        self._player_numbers = {name: number for number, name in enumerate(router.players)}
        self._agent_numbers = {agent: number for number, agent in enumerate(env.agents)}
        self.next_trajectory = first_trajectory
        self._slots = np.full((env.num_envs, 5), _VACANT)
        self._episodes: dict[int, tuple[int, dict[str, str]]] = {}
        """For each env, the id of its episode in progress and the name of each agent's player."""
        self._known_routes: dict[int, tuple[Array, list[Route]]] = {}

    @property
    def trajectories(self) -> Array:
        """The id of the trajectory in each slot, or -1."""
        return self._slots[:, _TRAJECTORY]

    @property
    def busy_envs(self) -> list[int]:
        """The envs that have an episode in progress."""
        return list(self._episodes)

    def without_envs(self, slots: Array, envs: Sequence[int]) -> Array:
        """Returns those of the slots that belong to none of these envs."""
        return slots[~np.isin(self._slots[slots, _ENV], envs)]

    def admit(self, joined: Sequence[NewAgent]) -> None:
        """Starts a trajectory for each of these agents, and tells their players."""
        missing = max(new.slot for new in joined) + 1 - len(self._slots)
        if missing > 0:
            self._slots = np.concatenate([self._slots, np.full((power_of_two(missing), 5), _VACANT)])
        by_player: dict[str, list[int]] = {}
        for new in joined:
            episode, played_by = self._episodes.setdefault(new.env_index, (self.next_trajectory, {}))
            name = self._router.assign(new)
            played_by[new.agent] = name
            agent = self._agent_numbers.get(new.agent, -1)
            self._slots[new.slot] = self.next_trajectory, new.env_index, agent, episode, self._player_numbers[name]
            self.next_trajectory += 1
            by_player.setdefault(name, []).append(new.slot)
        for name, slots in by_player.items():
            self._router.players[name].join(slots)
        self._known_routes.clear()

    def vacate(self, slots: Array) -> None:
        self._slots[slots, _TRAJECTORY] = _VACANT

    def lose(self, env_index: int) -> None:
        """Forgets an env's episode, which broke off."""
        self._slots[self._slots[:, _ENV] == env_index, _TRAJECTORY] = _VACANT
        self._episodes.pop(env_index, None)

    def end(self, episode: Episode) -> None:
        """Fills in the episode's id and its players."""
        episode.game, episode.policies = self._episodes.pop(episode.world, (-1, {}))
        self._router.ended(episode)

    def routes_of_group(self, group: int, rows: Rows) -> list[Route]:
        """Returns the routes of a group's ready rows. They are kept for as long as it gives the same array of slots."""
        known = self._known_routes.get(group)
        if known is None or known[0] is not rows.slot:
            known = (rows.slot, self.routes(rows.slot))
            self._known_routes[group] = known
        return known[1]

    def routes(self, slots: Array) -> list[Route]:
        """Splits a batch with the agents in these slots among their players."""
        described = self._slots.take(slots, axis=0)
        if len(self._players) > 1:
            numbers = sorted(set(described[:, _PLAYER].tolist()))
        else:
            numbers = [0]
        if len(numbers) == 1:
            return [self._route(numbers[0], slots, described[:, :_PLAYER], None)]
        routes = []
        for number in numbers:
            rows = np.flatnonzero(described[:, _PLAYER] == number)
            routes.append(self._route(number, slots[rows], described[rows, :_PLAYER], rows))
        return routes

    def _route(self, player: int, slots: Array, identity: Array, rows: Array | None) -> Route:
        return Route(self._players[player], AgentBatch(slots, identity, padding_for(len(slots), self._num_envs)), rows)

    def unroll(self, slots: Array, steps: int, ended: Array, episodes: list[Episode]) -> Array:
        """Numbers many steps of single-agent envs as `end` and `admit` would, and returns each row's identity.

        `ended` and `episodes` are those of a `Segment`. The result is [steps * envs, 4].
        """
        identity = np.tile(self._slots[slots, :_PLAYER], (steps, 1))
        if not len(ended):
            return identity
        ids = np.full((steps + 1) * len(slots), _VACANT)
        ids[: len(slots)] = self._slots[slots, _TRAJECTORY]
        ids[len(slots) + ended] = self.next_trajectory + np.arange(len(ended))
        ids = np.maximum.accumulate(ids.reshape(-1, len(slots)))
        self.next_trajectory += len(ended)
        # With one agent, an episode's id is that of its trajectory.
        identity[:, _TRAJECTORY] = identity[:, _EPISODE] = ids[:-1].ravel()
        self._slots[slots, _TRAJECTORY] = self._slots[slots, _EPISODE] = ids[-1]
        for episode, number in zip(episodes, identity[ended, _EPISODE].tolist(), strict=True):
            episode.game = number
            episode.policies = dict(self._episodes[episode.world][1])
        for env_index, number in self._slots[slots][:, [_ENV, _EPISODE]].tolist():
            self._episodes[env_index] = number, self._episodes[env_index][1]
        self._known_routes.clear()
        return identity

    def state_dict(self) -> dict[str, Any]:
        return {
            "next_trajectory": self.next_trajectory,
            "slots": self._slots,
            "episodes": [[env_index, *episode] for env_index, episode in self._episodes.items()],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.next_trajectory = state["next_trajectory"]
        self._slots = state["slots"].copy()
        self._episodes = {env_index: (number, dict(played_by)) for env_index, number, played_by in state["episodes"]}
        self._known_routes.clear()
