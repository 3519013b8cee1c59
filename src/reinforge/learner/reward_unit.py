"""Finds the unit in which to learn rewards that are far from 1, for algorithms that do not scale them otherwise.

Initial weights, the Huber loss and SAC's temperature all assume rewards of an ordinary size.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from reinforge.learner.synchronizer import Synchronizer
from reinforge.policy import Policy
from reinforge.spaces.leaves import Array

# Sizes are counted by their binary exponent. These cover float32.
_LOWEST_EXPONENT = -150
_EXPONENTS = 280
# Rewards are ordinary, and stay exactly as they are, if some reach the first size and half stay below the second.
_SMALLEST_ORDINARY = 2.0**-5
_LARGEST_ORDINARY = 2.0**7
# A new unit changes the meaning of all learned values, so the old one stays until it is off by this factor.
_SLACK = 16
_ENOUGH_TO_SETTLE = 1000


def unit_for(counts: Array, present: float) -> float:
    """Returns a power of two, given the number of rewards with each exponent.

    Small rewards go by the largest, since a rare one may be the goal. Large ones go by the median, which a glitch
    leaves alone.
    """
    total = np.cumsum(counts)
    largest = 2.0 ** (np.flatnonzero(counts)[-1] + _LOWEST_EXPONENT)
    median = 2.0 ** (np.searchsorted(total, total[-1] / 2) + _LOWEST_EXPONENT)
    if present > 1 and 1 / _SLACK <= median / present <= _SLACK:
        return present
    if median >= _LARGEST_ORDINARY:
        return float(median)
    if largest >= _SMALLEST_ORDINARY:
        return 1.0
    if present < 1 and 1 / _SLACK <= largest / present <= _SLACK:
        return present
    return float(largest)


class RewardUnit:
    """Keeps `policy.reward_scale` up to date. All learners of a cluster count the same rewards."""

    def __init__(self, policy: Policy, others: Synchronizer, applies: bool) -> None:
        self._policy = policy
        self._applies = applies
        self._counts = np.zeros(_EXPONENTS)
        self._count_everywhere = others.summing(_EXPONENTS, self._count)
        self.is_open = applies
        """Whether it still looks at rewards. It stops once they have proved ordinary."""
        self.tensor: torch.Tensor = torch.ones((), device=policy.device)
        """The unit, for use in a loss."""
        self._in_tensor = 1.0

    def observe(self, rewards: Array) -> None:
        """Counts the sizes of these rewards [rows], and changes the policy's unit if they call for it."""
        rewards = rewards[rewards != 0]
        if len(rewards):
            places = np.frexp(rewards)[1] - 1 - _LOWEST_EXPONENT
            self._count_everywhere(np.bincount(places.clip(0, _EXPONENTS - 1), minlength=_EXPONENTS))

    def _count(self, counts: Array) -> None:
        self._counts += counts
        unit = unit_for(self._counts, self._policy.reward_scale)
        if unit != self._policy.reward_scale:
            self._policy.reward_scale = unit
        self.is_open = unit != 1 or bool(self._counts.sum() < _ENOUGH_TO_SETTLE)

    def follow_policy(self) -> None:
        """Copies the policy's unit into `tensor`, or resets it to 1 if the algorithm uses none.

        The policy may have been loaded since the last call, or have started from one that another algorithm trained.
        """
        if self._policy.reward_scale != self._in_tensor:
            if not self._applies:
                self._policy.reward_scale = 1.0
            self._in_tensor = self._policy.reward_scale
            self.tensor.fill_(self._in_tensor)

    def state_dict(self) -> dict[str, Any]:
        return {"counts": self._counts.copy(), "is_open": self.is_open}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.is_open = self._applies and bool(state["is_open"])
        self._counts = np.array(state["counts"])
