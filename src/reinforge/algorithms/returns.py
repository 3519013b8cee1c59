"""Targets and advantages along the links of a table."""

import numpy as np
import torch
from numba import njit
from torch import Tensor

from reinforge.spaces import Array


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


def masked_mean(values: Tensor, valid: Tensor) -> Tensor:
    """The mean over the cells that are not padding."""
    return torch.where(valid, values, 0.0).sum() / valid.float().sum().clamp(min=1)
