"""Targets and advantages along the links of a table."""

import numpy as np
from numba import njit

from reinforge.core.spaces import Array
from reinforge.data.table import Table
from reinforge.learner import Learner


def arriving_rewards(learner: Learner, table: Table) -> Array:
    """For each row, the reward for learning that led to it."""
    rows, reward = np.flatnonzero(table.trainable), np.zeros(len(table), np.float32)
    reward[table["next"][rows]] = learner.rewards(table, rows)
    return reward


@njit(cache=True)
def generalized_advantages(
    successor: Array, reward: Array, terminated: Array, value: Array, gamma: float, gae_lambda: float
) -> Array:
    """GAE for each row of a chunk (Schulman et al. 2016, eq. 16), and 0 where it has no successor.

    A_t = r + gamma * V(next) - V + gamma * lambda * A(next), with the reward and the flag read from the next row.
    """
    advantage = np.zeros(len(value), np.float32)
    for row in range(len(value) - 1, -1, -1):
        following = successor[row]
        if following >= 0:
            future = 0.0 if terminated[following] else value[following] + gae_lambda * advantage[following]
            advantage[row] = reward[following] + gamma * future - value[row]
    return advantage


@njit(cache=True)
def v_trace(
    successor: Array,
    reward: Array,
    terminated: Array,
    value: Array,
    rho: Array,
    trace: Array,
    gamma: float,
    fade: float,
) -> tuple[Array, Array]:
    """Advantages, and V-trace targets less the values (Espeholt et al. 2018, remark 1 and 2).

    v - V = rho * delta + gamma * lambda * c * (v - V)(next). The advantage is the same without rho and c.
    """
    advantage, correction = np.zeros(len(value), np.float32), np.zeros(len(value), np.float32)
    for row in range(len(value) - 1, -1, -1):
        following = successor[row]
        if following >= 0:
            discount = 0.0 if terminated[following] else gamma
            delta, onward = (
                reward[following] + discount * value[following] - value[row],
                discount * fade * correction[following],
            )
            advantage[row], correction[row] = delta + onward, rho[row] * delta + trace[row] * onward
    return advantage, correction
