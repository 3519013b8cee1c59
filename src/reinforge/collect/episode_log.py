"""Logs the observations and actions of whole episodes, as the env gave and got them."""

from dataclasses import dataclass, field

from reinforge.collect.player import AgentBatch, Player
from reinforge.collect.router import PolicyRouter
from reinforge.envs.adapter import NewAgent
from reinforge.envs.episodes import Episode
from reinforge.envs.info_columns import storable_columns
from reinforge.spaces.leaves import Array, Arrays


@dataclass
class Trajectory:
    """What one agent saw and did in one episode."""

    agent: str
    group: int
    seen: list[Arrays] = field(default_factory=list)
    actions: list[list[Array]] = field(default_factory=list)
    """Each step's action, as its leaves."""


class EpisodeLog:
    """Holds the trajectories of the episodes that are played through its `router`."""

    def __init__(self) -> None:
        self._games: dict[int, dict[int, Trajectory]] = {}
        self._in_slot: dict[int, NewAgent] = {}

    def router(self, inner: PolicyRouter) -> PolicyRouter:
        """Returns a router that plays as this one does, and logs."""

        def name_of(new: NewAgent) -> str:
            self._in_slot[new.slot] = new
            return inner.assign(new)

        return PolicyRouter({name: _Logged(player, self) for name, player in inner.players.items()}, name_of)

    def note(self, agents: AgentBatch, columns: Arrays, actions: list[Array] | None) -> None:
        """Adds one row to each agent's trajectory. A final row has no action."""
        for row, (stream, _, _, game) in enumerate(agents.identity.tolist()):
            new = self._in_slot[agents.slot[row]]
            trajectory = self._games.setdefault(game, {}).setdefault(stream, Trajectory(new.agent, new.group))
            trajectory.seen.append({name: column[row] for name, column in storable_columns(columns).items()})
            if actions is not None:
                trajectory.actions.append([leaf[row] for leaf in actions])

    @property
    def trajectories(self) -> list[Trajectory]:
        """All that it holds, whether or not they have ended."""
        return [trajectory for game in self._games.values() for trajectory in game.values()]

    def take(self, episode: Episode) -> list[Trajectory]:
        """Returns the trajectories of an episode that has ended, and forgets them."""
        return list(self._games.pop(episode.game, {}).values())


class _Logged(Player):
    def __init__(self, player: Player, log: EpisodeLog) -> None:
        self._player = player
        self._log = log

    def join(self, slots: list[int]) -> None:
        self._player.join(slots)

    def act(self, agents: AgentBatch, columns: Arrays) -> list[Array]:
        actions = self._player.act(agents, columns)
        self._log.note(agents, columns, actions)
        return actions

    def finish(self, agents: AgentBatch, columns: Arrays) -> None:
        self._log.note(agents, columns, None)
