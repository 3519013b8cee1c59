"""The base of players that take the env's own observation and give its own action, for one agent at a time."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from reinforge.collect.player import AgentBatch, Player
from reinforge.core.errors import EnvError, SettingsError
from reinforge.players.seat import Seat
from reinforge.spaces.collections import text_cell
from reinforge.spaces.leaves import Array, Arrays, Leaf, choices, is_text
from reinforge.spaces.ragged import stacked
from reinforge.spaces.step_infos import GIVEN
from reinforge.spaces.values import conform, pick
from reinforge.spaces.violation import SpaceViolation


class Turn(NamedTuple):
    """What one agent gets when it must act."""

    slot: int
    step: int
    """The number of actions that it has taken in this episode."""
    observation: Any
    info: dict[str, Any]
    """The env's info, with the `action_mask` if there is one."""
    reward: float


def _contains(leaf: Leaf, value: Array) -> bool:
    space = leaf.space
    if type(space) is spaces.Box:
        # Gymnasium's own test takes longer than most rules do.
        return bool(((space.low <= value) & (value <= space.high) & np.isfinite(value)).all())
    return space.contains(value)


class OneByOne(Player, ABC):
    """Turns rows back into observations, and checks the actions. A subclass defines `choose`."""

    def __init__(self, seat: Seat) -> None:
        self.seat = seat
        self._steps: dict[int, int] = {}
        self._writes_text = is_text(seat.agent.action_space)

    @abstractmethod
    def choose(self, turn: Turn) -> Any:
        """Returns the agent's action."""

    def join(self, slots: list[int]) -> None:
        self._steps |= dict.fromkeys(slots, 0)

    def act(self, agents: AgentBatch, columns: Arrays) -> list[Array]:
        actions = []
        for row, slot in enumerate(agents.slot.tolist()):
            mask = columns["mask"][row] if self.seat.agent.mask else None
            actions.append(self._action(self._turn(slot, columns, row), mask))
        return [stacked(list(leaf), self._writes_text) for leaf in zip(*actions, strict=True)]

    def _turn(self, slot: int, columns: Arrays, row: int) -> Turn:
        agent = self.seat.agent
        own = {leaf.name: columns[leaf.name][row].copy() for leaf in agent.observation_leaves}
        info = {}
        if GIVEN in columns:
            info = dict(columns[GIVEN][row] or {})
        if agent.mask:
            own["mask"] = columns["mask"][row]
            info["action_mask"] = own["mask"].astype(np.int8)
        step = self._steps.get(slot, 0)
        self._steps[slot] = step + 1
        return Turn(slot, step, agent.observation_from(own), info, float(columns["reward"][row]))

    def _action(self, turn: Turn, mask: Array | None) -> list[Array]:
        """Returns each leaf of the agent's action."""
        try:
            action = self.choose(turn)
        except SettingsError:
            raise
        except Exception as error:
            raise self._error(turn, f"raised {type(error).__name__}: {error}") from error
        if self._writes_text:
            if not isinstance(action, str):
                raise self._error(turn, f"gave {action!r:.60}, but the action should be text")
            return [text_cell(action)]
        values = []
        for leaf in self.seat.agent.action_leaves:
            try:
                # It is copied, since the player may reuse its array for the next agent.
                value = conform(leaf, pick(action, leaf.path), leaf.shape).copy()
            except SpaceViolation as error:
                raise self._error(turn, f"gave a wrong action: {error}") from None
            if not _contains(leaf, value):
                raise self._error(turn, f"gave {value} for {leaf.name}, a {leaf.space}")
            values.append(value)
        if mask is not None:
            self._refuse_illegal(turn, values, mask)
        return values

    def _refuse_illegal(self, turn: Turn, values: list[Array], mask: Array) -> None:
        """A policy can never take a forbidden action, so it could neither imitate one nor be fairly compared."""
        agent = self.seat.agent
        chosen = []
        for leaf, value in zip(agent.action_leaves, values, strict=True):
            found = choices(leaf.space)
            if found:
                chosen += np.ravel(value - found[0]).astype(int).tolist()
        start = 0
        for element, shape in enumerate(agent.mask_shapes):
            # A mask with several axes also has one for each earlier element.
            if not mask[start + np.ravel_multi_index(chosen[element + 1 - len(shape) : element + 1], shape)]:
                shown = ", ".join(map(str, values))
                raise self._error(turn, f"gave {shown}, which the action mask forbids")
            start += math.prod(shape)

    def _error(self, turn: Turn, problem: str) -> EnvError:
        return EnvError(f"{self.seat.label} {problem.rstrip('.')}, at step {turn.step + 1} of an episode.")

    def state_dict(self) -> dict[str, Any]:
        return {"steps": list(self._steps.items())}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        # The state may be that of another kind of player, since a resume can be given another script or teacher.
        self._steps = dict(state.get("steps", ()))
