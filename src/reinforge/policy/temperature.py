"""A temperature sharpens or flattens a policy's probabilities, which makes it play more or less steadily."""

import math
from numbers import Real

import torch
from torch import Tensor

from reinforge.core.errors import InputError
from reinforge.policy.networks.distributions import ILLEGAL, Categorical, is_legal
from reinforge.policy.networks.head import Head, IndependentHead
from reinforge.policy.networks.joint import ActionDistribution, JointDistribution

TEMPERATURE = "acting/temperature"
"""The input [batch] of acting that holds each agent's temperature, if there is one."""

# Beyond these, the scores would leave float32's range, and the action is as good as greedy or uniform.
_COLDEST = 1e-6
_HOTTEST = 1e6


def checked_temperature(given: object) -> float:
    """Returns a user's temperature as a float."""
    if isinstance(given, bool) or not isinstance(given, Real) or not 0 <= float(given) < math.inf:
        raise InputError(f"temperature should be a number from 0 up, but is {given!r:.80}.")
    return min(float(given), _HOTTEST)


def refuse_without_probabilities(head: Head, is_team: bool) -> None:
    """Raises unless each part of the action is a choice with probabilities of its own."""
    are_choices = all(isinstance(marginal, Categorical) for marginal in head.by_leaf.values())
    if is_team or not isinstance(head, IndependentHead) or not are_choices:
        raise InputError(
            "temperature needs a policy with independent probabilities of discrete actions, as PPO's and AlphaZero's "
            "are. This one can sample with `explore`."
        )


def tempered(distribution: JointDistribution, temperature: Tensor) -> ActionDistribution:
    """Returns the distribution with each probability raised to the power 1 / temperature, and normalised."""
    divisor = temperature.clamp(min=_COLDEST)[:, None, None]
    parts = {}
    for name, (marginal, log_probs) in distribution.parts.items():
        scores = torch.where(is_legal(log_probs), log_probs / divisor, ILLEGAL)
        parts[name] = marginal, scores.log_softmax(-1)
    return ActionDistribution(parts)
