"""A shop orders goods each morning for a week. The file also logs how a hesitant manager runs it."""

import csv
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from reinforge.spaces.leaves import Array

DAYS = 7
SHELF = 6
PRICE = 5
COST = 2
DEMAND = [0.1, 0.3, 0.4, 0.2]
"""The chance that 0, 1, 2 or 3 items are wanted on a day."""


def day_of(stock: int, order: int, demand: int) -> tuple[int, int]:
    """Returns the next morning's stock and the day's profit."""
    shelf = min(stock + order, SHELF)
    sold = min(shelf, demand)
    return shelf - sold, PRICE * sold - COST * order


class Shop(gym.Env[Array, Any]):
    observation_space = spaces.Box(0, DAYS, (2,))
    action_space = spaces.Discrete(3)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        self.day = self.stock = 0
        return np.array([self.day, self.stock], np.float32), {}

    def step(self, action: Any) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        self.stock, profit = day_of(self.stock, int(action), self.np_random.choice(len(DEMAND), p=DEMAND))
        self.day += 1
        return np.array([self.day, self.stock], np.float32), profit, self.day == DAYS, False, {}


def manager(day: float, stock: float) -> list[float]:
    """Returns the chance of each order."""
    return [0.2, 0.3, 0.5] if stock < 3 else [0.4, 0.3, 0.3]


def write_log(path: str | Path, weeks: int, seed: int = 0, chances: Callable[..., Sequence[float]] = manager) -> None:
    """Writes a CSV file of weeks in which the orders are drawn by `chances`."""
    env = Shop()
    random = np.random.default_rng(seed)
    env.reset(seed=int(random.integers(2**31)))
    with open(path, "w", newline="", encoding="utf-8") as file:
        log = csv.writer(file)
        log.writerow(["episode", "obs_day", "obs_stock", "action", "chance", "reward", "terminated"])
        for week in range(weeks):
            seen, _ = env.reset()
            for _ in range(DAYS):
                order = random.choice(3, p=chances(*seen))
                following, profit, is_over, *_ = env.step(order)
                log.writerow([week, *seen, order, chances(*seen)[order], profit, is_over])
                seen = following


def true_value(choose: Callable[[Any], Any]) -> float:
    """Returns the exact expected profit of a week, for a rule that maps [day, stock] to an order."""
    values = [0.0] * (SHELF + 1)
    for day in reversed(range(DAYS)):
        orders = [choose([day, stock]) for stock in range(SHELF + 1)]
        days = [[day_of(stock, order, demand) for demand in range(len(DEMAND))] for stock, order in enumerate(orders)]
        values = [np.dot(DEMAND, [profit + values[left] for left, profit in outcomes]) for outcomes in days]
    return float(values[0])
