"""The base of players that take the env's own observation and give its own action, for one agent at a time."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from reinforge.collect.player import AgentBatch, Player
from reinforge.core.errors import EnvError
from reinforge.players.seat import Seat
from reinforge.spaces import SpaceViolation
from reinforge.spaces.leaves import Array, Arrays, Leaf
from reinforge.spaces.values import conform, pick


class OneByOne(Player, ABC):
    """Turns rows back into observations, and checks the actions. A subclass defines `choose`."""

    def __init__(self, seat: Seat) -> None:
        self.seat = seat

    @abstractmethod
    def choose(self, slot: int, observation: Any, info: dict[str, Any]) -> Any:
        """Returns the action of the agent in this slot. `info` has its `action_mask`, if the env gives one."""

    def act(self, agents: AgentBatch, columns: Arrays) -> list[Array]:
        actions = []
        for row, slot in enumerate(agents.slot.tolist()):
            actions.append(self._action(slot, {name: column[row].copy() for name, column in columns.items()}))
        return [self._checked(leaf, actions) for leaf in self.seat.agent.action_leaves]

    def _action(self, slot: int, row: Arrays) -> Any:
        agent = self.seat.agent
        observation = agent.observation_from(row)
        info = {"action_mask": row["mask"].astype(np.int8)} if agent.mask else {}
        try:
            return self.choose(slot, observation, info)
        except Exception as error:
            raise EnvError(f"the script of '{self.seat.name}' raised {type(error).__name__}: {error}.") from error

    def _checked(self, leaf: Leaf, actions: list[Any]) -> Array:
        """Returns one leaf of the actions, as [agents, ...]."""
        name = self.seat.name
        try:
            values = [conform(leaf, pick(action, leaf.path), leaf.shape) for action in actions]
        except SpaceViolation as error:
            raise EnvError(f"the script of '{name}' gave a wrong action: {error}.") from None
        for value in values:
            if not leaf.space.contains(value):
                raise EnvError(f"the script of '{name}' gave {value} for {leaf.name}, a {leaf.space}.")
        return np.stack(values)
