"""Says which player acts for each agent."""

from collections.abc import Callable, Mapping
from typing import Any

from reinforge.collect.player import Player
from reinforge.envs import Episode
from reinforge.envs.adapter import NewAgent


class PolicyRouter:
    """Decides which player acts for each agent."""

    def __init__(self, players: Mapping[str, Player], name_of: Callable[[NewAgent], str]) -> None:
        self.players = dict(players)
        self._name_of = name_of

    @classmethod
    def joining(cls, routers: Mapping[str, "PolicyRouter"], choose: Callable[[NewAgent], str]) -> "PolicyRouter":
        """Returns a router that hands each agent to the one of these that `choose` names."""
        players = {f"{key}/{name}": own for key, router in routers.items() for name, own in router.players.items()}

        def name_of(new: NewAgent) -> str:
            key = choose(new)
            return f"{key}/{routers[key].assign(new)}"

        return cls(players, name_of)

    def assign(self, new: NewAgent) -> str:
        """Returns the name of the player for an agent that starts a trajectory."""
        return self._name_of(new)

    def ended(self, episode: Episode) -> None:
        """Is called when an episode ends, before any agent of that env's next episode is assigned."""

    def state_dict(self) -> dict[str, Any]:
        return {"players": {name: player.state_dict() for name, player in self.players.items()}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, player in self.players.items():
            player.load_state_dict(state["players"][name])

    def lost_memories(self) -> list[str]:
        return [name for player in self.players.values() for name in player.lost_memories()]
