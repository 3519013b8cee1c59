"""The deep sea of bsuite (Osband et al. 2020), a test of exploration."""

from typing import Any

import gymnasium as gym
import numpy as np

from reinforge.spaces.leaves import Array

_COST_OF_CROSSING = 0.01


class DeepSea(gym.Env[Any, Any]):
    """A diver starts at the top left of a square grid, and sinks one row in each step, to the left or the right.

    Going right costs a little. Going right in every step finds a treasure of 1, which random actions do once in
    2 ** `size` episodes. Which action goes right differs from cell to cell, and `mapping_seed` decides that. The
    observation [size, size] is 1 at the diver's cell.
    """

    def __init__(self, size: int = 16, mapping_seed: int = 0) -> None:
        self.observation_space = gym.spaces.Box(0, 1, (size, size))
        self.action_space = gym.spaces.Discrete(2)
        self._size = size
        self._goes_right = np.random.RandomState(mapping_seed).binomial(1, 0.5, (size, size))
        self._row = 0
        self._column = 0

    def _observe(self) -> Array:
        grid = np.zeros((self._size, self._size), np.float32)
        if self._row < self._size:
            grid[self._row, self._column] = 1
        return grid

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        self._row = 0
        self._column = 0
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        last = self._size - 1
        goes_right = action == self._goes_right[self._row, self._column]
        finds_treasure = bool(goes_right and self._column == last)
        reward = float(finds_treasure)
        if goes_right:
            reward -= _COST_OF_CROSSING / self._size
            self._column = min(self._column + 1, last)
        else:
            self._column = max(self._column - 1, 0)
        self._row += 1
        return self._observe(), reward, self._row == self._size, False, {"is_success": finds_treasure}
