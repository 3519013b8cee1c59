"""One machine must work off a list of jobs. A job that ends after it is due costs its weight for each hour of delay."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from reinforge.spaces.leaves import Array

HOURS, DUE, WEIGHT = range(3)


class Workshop(gym.Env[Any, Any]):
    def __init__(self, jobs: int = 10) -> None:
        self.count = jobs
        # Each waiting job shows the hours that it takes, the hours until it is due, and its weight.
        self.observation_space = spaces.Sequence(spaces.Box(-np.inf, np.inf, (3,)), stack=True)
        self.action_space = spaces.Discrete(jobs)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        self.jobs = self.np_random.uniform([1, 5, 1], [9, 40, 5], (self.count, 3)).astype(np.float32)
        return self.jobs, {}

    def step(self, action: Any) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        hours, due, weight = self.jobs[action]
        self.jobs = np.delete(self.jobs, action, axis=0)
        # The delay that this job adds to the waiting ones is charged now, which makes its cause easy to learn.
        late_before = np.maximum(-self.jobs[:, DUE], 0)
        self.jobs[:, DUE] -= hours
        added = np.maximum(-self.jobs[:, DUE], 0) - late_before
        cost = weight * np.clip(hours - due, 0, hours) + self.jobs[:, WEIGHT] @ added
        return self.jobs, -float(cost), not len(self.jobs), False, {}


def earliest_due_date(jobs: Array) -> int:
    return int(jobs[:, DUE].argmin())


def weighted_shortest_job(jobs: Array) -> int:
    return int((jobs[:, HOURS] / jobs[:, WEIGHT]).argmin())


def mean_cost(choose: Callable[[Array], Any], jobs: int = 10, episodes: int = 100) -> float:
    """Returns the mean cost of a rule, which maps the waiting jobs to an index. All rules get the same lists."""
    env = Workshop(jobs)
    total = 0.0
    for seed in range(episodes):
        waiting, _ = env.reset(seed=seed)
        done = False
        while not done:
            waiting, reward, done, _, _ = env.step(choose(waiting))
            total -= reward
    return total / episodes
