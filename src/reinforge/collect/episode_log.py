"""Logs the observations and actions of whole episodes, as the env gave and got them."""

from dataclasses import dataclass, field

from reinforge.collect.player import AgentBatch, Player
from reinforge.spaces import AgentSpec
from reinforge.spaces.leaves import Array, Arrays


@dataclass
class Trajectory:
    """What one agent saw and did in one episode."""

    policy: str
    agent: int
    seen: list[Arrays] = field(default_factory=list)
    actions: list[Arrays] = field(default_factory=list)


class EpisodeLogger(Player):
    """Wraps a player, and adds what it sees and does to `games`, by episode and by trajectory id."""

    def __init__(self, name: str, player: Player, agent: AgentSpec, games: dict[int, dict[int, Trajectory]]) -> None:
        self._name = name
        self._player = player
        self._games = games
        self._leaves = [leaf.name for leaf in agent.action_leaves]

    def join(self, slots: list[int]) -> None:
        self._player.join(slots)

    def _note(self, agents: AgentBatch, columns: Arrays, actions: list[Array] | None) -> None:
        for row, (stream, _, agent, game) in enumerate(agents.identity.tolist()):
            trajectory = self._games.setdefault(game, {}).setdefault(stream, Trajectory(self._name, agent))
            trajectory.seen.append({name: column[row] for name, column in columns.items()})
            if actions is not None:
                trajectory.actions.append(
                    {name: column[row] for name, column in zip(self._leaves, actions, strict=True)}
                )

    def act(self, agents: AgentBatch, columns: Arrays) -> list[Array]:
        actions = self._player.act(agents, columns)
        self._note(agents, columns, actions)
        return actions

    def finish(self, agents: AgentBatch, columns: Arrays) -> None:
        self._note(agents, columns, None)
