"""Sorts the agents of a multi-agent env into groups that have the same spaces."""

from collections.abc import Iterable
from typing import Any

from reinforge.core.errors import SettingsError
from reinforge.envs.fixed_spaces import FixedActionSpace
from reinforge.envs.multi.apis import Game, Turn
from reinforge.envs.multi.global_state import GlobalState
from reinforge.spaces import AgentSpec, ObservationReader, SpaceViolation
from reinforge.spaces.leaves import Space
from reinforge.spaces.spec import mask_in


class AgentGroups:
    """The agent groups of an env, as found at its first reset.

    An agent that appears later may have any name, but must have the spaces of one of these groups.
    """

    def __init__(self, game: Game, first: Turn, with_state: bool) -> None:
        self._spaces: list[tuple[Space, Space]] = []
        self.known: dict[Any, int] = {}
        for agent in dict.fromkeys([*game.known_agents, *first.observations]):
            own = game.spaces(agent)
            if own not in self._spaces:
                self._spaces.append(own)
            self.known[agent] = self._spaces.index(own)
        if not self.known:
            raise SettingsError("env: it has no agent after its reset, and no `possible_agents`")
        self._action_spaces = [FixedActionSpace(actions) for _, actions in self._spaces]
        specs = [self._discover(group, first) for group in range(len(self._spaces))]
        self.global_state: GlobalState | None = None
        if with_state:
            self.global_state = GlobalState(game, {agent: specs[group] for agent, group in self.known.items()})
            specs = [spec.with_state(self.global_state.space) for spec in specs]
        self.readers = [ObservationReader(spec) for spec in specs]

    def _discover(self, group: int, first: Turn) -> AgentSpec:
        def masked(agents: Iterable[Any]) -> bool:
            return any(mask_in(first.infos.get(agent)) is not None for agent in agents)

        plain = AgentSpec.discover(*self._spaces[group], in_info=False, has_method=False)
        # If no agent of this group has had a turn yet, assume that it gets its masks as the other groups do.
        seen = [agent for agent in first.observations if self.known[agent] == group]
        if seen:
            in_info = masked(seen)
        else:
            in_info = masked(first.observations) and plain.mask_size > 0
        mask = next((mask_in(first.infos.get(agent)) for agent in seen or first.observations), None)
        return AgentSpec.discover(*self._spaces[group], in_info=in_info, has_method=False, first_mask=mask)

    def of(self, game: Game, agent: Any) -> int:
        """Returns the number of an agent's group. Raises if its spaces have changed, or fit no group."""
        if agent in self.known:
            self._action_spaces[self.known[agent]].check(game.spaces(agent)[1])
            return self.known[agent]
        own = game.spaces(agent)
        if own not in self._spaces:
            raise SpaceViolation(f"its spaces {own} are those of no agent in `possible_agents` or at the first reset")
        return self._spaces.index(own)
