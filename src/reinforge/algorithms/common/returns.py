"""Advantages and value targets, computed backward along the `next` links of a table."""

import numpy as np
from numba import njit

from reinforge.data.table import Table
from reinforge.learner import Learner
from reinforge.spaces.leaves import Array


def arriving_rewards(learner: Learner, table: Table) -> Array:
    """Returns for each row the reward that led to it, after scaling and curiosity."""
    rows = np.flatnonzero(table.trainable)
    reward = np.zeros(len(table), np.float32)
    reward[table["next"][rows]] = learner.rewards(table, rows)
    return reward


@njit(cache=True)
def generalized_advantages(
    successor: Array, reward: Array, terminated: Array, value: Array, gamma: float, gae_lambda: float
) -> Array:
    """Returns GAE for each row of a rollout (Schulman et al. 2016, eq. 16), or 0 where it has no successor.

    A = r + gamma * V(next) - V + gamma * lambda * A(next). The reward and `terminated` are read from the next row.
    """
    advantage = np.zeros(len(value), np.float32)
    for row in range(len(value) - 1, -1, -1):
        following = successor[row]
        if following >= 0:
            if terminated[following]:
                future = 0.0
            else:
                future = value[following] + gae_lambda * advantage[following]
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
    gae_lambda: float,
) -> tuple[Array, Array]:
    """Returns the advantages, and the V-trace targets v minus the values V (Espeholt et al. 2018, remarks 1 and 2).

    v - V = rho * delta + gamma * lambda * c * (v - V)(next). The advantage is the same sum without rho and c.
    """
    advantage = np.zeros(len(value), np.float32)
    correction = np.zeros(len(value), np.float32)
    for row in range(len(value) - 1, -1, -1):
        following = successor[row]
        if following >= 0:
            discount = 0.0 if terminated[following] else gamma
            delta = reward[following] + discount * value[following] - value[row]
            onward = discount * gae_lambda * correction[following]
            advantage[row] = delta + onward
            correction[row] = rho[row] * delta + trace[row] * onward
    return advantage, correction
