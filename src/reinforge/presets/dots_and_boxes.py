"""Dots and boxes for any number of players, and a greedy bot for it."""

import copy
from typing import Any

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv

from reinforge.spaces.leaves import Array

_ACROSS, _DOWN, _SIDES = 0, 1, 2


def _lines(size: int) -> list[tuple[int, int, int]]:
    """Returns the first dot and the direction of each action's line."""
    across = [(row, column, _ACROSS) for row in range(size + 1) for column in range(size)]
    return across + [(row, column, _DOWN) for row in range(size) for column in range(size + 1)]


def _boxes_beside(line: tuple[int, int, int], size: int) -> list[tuple[int, int]]:
    row, column, direction = line
    before = (row - 1, column) if direction == _ACROSS else (row, column - 1)
    return [box for box in (before, (row, column)) if min(box) >= 0 and max(box) < size]


class DotsAndBoxes(AECEnv):  # type: ignore[misc]
    """Players draw lines between dots. One who closes a box earns 1, and moves again.

    Each dot of the observation shows its lines to the right and downward, and how many sides the box between them has.
    """

    metadata: dict[str, Any] = {"name": "dots_and_boxes", "render_modes": ["ansi"]}

    def __init__(self, size: int = 4, players: int = 3, render_mode: str | None = None) -> None:
        super().__init__()
        self.render_mode = render_mode
        self.possible_agents = [f"player_{number}" for number in range(players)]
        self._size = size
        self._lines = _lines(size)
        self._beside = [_boxes_beside(line, size) for line in self._lines]
        self._actions: spaces.Space[Any] = spaces.Discrete(len(self._lines))
        board = spaces.MultiBinary([size + 1, size + 1, _SIDES + 5])
        self._observations = spaces.Dict(observation=board, action_mask=spaces.MultiBinary(len(self._lines)))

    def observation_space(self, agent: str) -> spaces.Dict:
        return self._observations

    def action_space(self, agent: str) -> spaces.Space[Any]:
        return self._actions

    def reset(self, seed: int | None = None, options: Any = None) -> None:
        self.agents = list(self.possible_agents)
        self.agent_selection = self.agents[0]
        self.rewards = dict.fromkeys(self.agents, 0.0)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0.0)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos: dict[str, Any] = {agent: {} for agent in self.agents}
        self._board = np.zeros((self._size + 1, self._size + 1, _SIDES + 5), np.int8)
        self._board[:-1, :-1, _SIDES] = 1
        self._is_free = np.ones(len(self._lines), np.int8)

    def observe(self, agent: str) -> dict[str, Array]:
        return {"observation": self._board.copy(), "action_mask": self._is_free.copy()}

    def step(self, action: int | None) -> None:
        mover = self.agent_selection
        if self.terminations[mover]:
            self._was_dead_step(action)
            return
        assert action is not None
        self._is_free[action] = 0
        self._board[self._lines[action]] = 1
        closed = 0
        for box in self._beside[action]:
            sides = self._board[box][_SIDES:]
            count = int(sides.argmax()) + 1
            sides[count - 1 : count + 1] = 0, 1
            closed += count == 4
        self.rewards = dict.fromkeys(self.agents, 0.0) | {mover: float(closed)}
        self._cumulative_rewards[mover] = 0
        self._accumulate_rewards()
        if not self._is_free.any():
            self.terminations = dict.fromkeys(self.agents, True)
        if not closed:
            self.agent_selection = self.agents[(self.agents.index(mover) + 1) % len(self.agents)]

    def clone(self) -> "DotsAndBoxes":
        """Returns a copy that shares the tables which never change."""
        twin = copy.copy(self)
        for name in ("agents", "rewards", "_cumulative_rewards", "terminations", "truncations", "infos"):
            setattr(twin, name, getattr(self, name).copy())
        twin._board = self._board.copy()
        twin._is_free = self._is_free.copy()
        return twin

    def render(self) -> str:
        """Returns the board as text, with the number of each line that is still free."""
        text = np.full((2 * self._size + 1, 2 * self._size + 1), "", object)
        text[::2, ::2] = "+"
        for action, (row, column, direction) in enumerate(self._lines):
            drawn = "---" if direction == _ACROSS else "|"
            shown = str(action) if self._is_free[action] else drawn
            text[2 * row + (direction == _DOWN), 2 * column + (direction == _ACROSS)] = shown
        return "\n".join("".join(cell.center(3) for cell in row) for row in text)


def greedy(observation: dict[str, Array]) -> int:
    """Closes a box if it can. Otherwise it avoids giving one its third side, if it can."""
    board = observation["observation"]
    size = len(board) - 1
    sides = board[..., _SIDES:].argmax(2)
    lines = _lines(size)
    closing = []
    safe = []
    free = np.flatnonzero(observation["action_mask"]).tolist()
    for action in free:
        beside = [sides[box] for box in _boxes_beside(lines[action], size)]
        if 3 in beside:
            closing.append(action)
        elif 2 not in beside:
            safe.append(action)
    return int(np.random.choice(closing or safe or free))
