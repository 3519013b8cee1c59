"""Advantages and value targets, computed backward along the `next` links of a table."""

import numpy as np

from reinforge.capture.loops import compiled
from reinforge.data.table import Table
from reinforge.learner import Learner
from reinforge.spaces.leaves import Array


def arriving_rewards(learner: Learner, table: Table) -> Array:
    """Returns for each row the reward that led to it, after scaling and curiosity."""
    rows = np.flatnonzero(table.trainable)
    reward = np.zeros(len(table), np.float32)
    reward[table["next"][rows]] = learner.rewards(table, rows)
    return reward


@compiled
def _generalized_advantages(
    successor: Array, reward: Array, terminated: Array, value: Array, gamma: float, gae_lambda: float, advantage: Array
) -> None:
    for row in range(len(value) - 1, -1, -1):
        following = successor[row]
        if following >= 0:
            future = 0.0
            if not terminated[following]:
                future = value[following] + gae_lambda * advantage[following]
            advantage[row] = reward[following] + gamma * future - value[row]


def generalized_advantages(
    successor: Array, reward: Array, terminated: Array, value: Array, gamma: float, gae_lambda: float
) -> Array:
    """Returns GAE for each row of a rollout (Schulman et al. 2016, eq. 16), or 0 where it has no successor.

    A = r + gamma * V(next) - V + gamma * lambda * A(next). The reward and `terminated` are read from the next row.
    """
    advantage = np.zeros(len(value), np.float32)
    _generalized_advantages(successor, reward, terminated, value, gamma, gae_lambda, advantage)
    return advantage


@compiled
def _v_trace(
    successor: Array,
    reward: Array,
    terminated: Array,
    value: Array,
    rho: Array,
    trace: Array,
    gamma: float,
    gae_lambda: float,
    advantage: Array,
    correction: Array,
) -> None:
    for row in range(len(value) - 1, -1, -1):
        following = successor[row]
        if following >= 0:
            discount = gamma
            if terminated[following]:
                discount = 0.0
            delta = reward[following] + discount * value[following] - value[row]
            onward = discount * gae_lambda * correction[following]
            advantage[row] = delta + onward
            correction[row] = rho[row] * delta + trace[row] * onward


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
    _v_trace(successor, reward, terminated, value, rho, trace, gamma, gae_lambda, advantage, correction)
    return advantage, correction
