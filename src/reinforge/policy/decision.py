"""An action together with the numbers behind it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from reinforge.capture.named import Tensors
from reinforge.policy.networks.continuous import Continuous
from reinforge.policy.networks.distributions import Categorical, Choice
from reinforge.policy.networks.head import Head
from reinforge.policy.networks.joint import JointDistribution
from reinforge.policy.networks.q_values import QValues
from reinforge.spaces.leaves import Arrays


@dataclass(frozen=True)
class Decision:
    """What `Actor.decide` returns. From a batched actor, each entry has one row for each agent."""

    action: Any
    """The action, as `act` returns it."""
    log_prob: Any
    """The log-probability of the action under the policy's distribution, or its log-density in the env's units.

    A continuous action that was clipped or rounded has a probability.
    """
    probabilities: Arrays | None
    """The probability of each choice, by the name of each discrete leaf of the action, or None if there are none."""
    q_values: Arrays | None
    """The value of each choice in the same form, from a Q-learning policy. It is -inf for an illegal one."""
    value: Any
    """The expected discounted return in the env's reward units, or None if the policy has no critic to tell it."""


def _by_element(marginal: Choice, scores: Tensor) -> Tensor:
    return scores.reshape(len(scores), *marginal.shape, marginal.values)


def probabilities_of(distribution: JointDistribution) -> Tensors:
    """Returns the probabilities [rows, ..., choices] of each categorical leaf."""
    return {
        name: _by_element(marginal, scores.exp())
        for name, (marginal, scores) in distribution.parts.items()
        if isinstance(marginal, Categorical)
    }


def q_values_of(distribution: JointDistribution) -> Tensors:
    """Returns the values [rows, ..., choices] of each leaf that has Q-values. An illegal choice has -inf."""
    return {
        name: _by_element(marginal, torch.where(marginal.legal(scores), scores, -torch.inf))
        for name, (marginal, scores) in distribution.parts.items()
        if isinstance(marginal, QValues)
    }


def log_prob_of(distribution: JointDistribution, head: Head, action: Tensors, explore: bool) -> Tensor:
    """Returns the action's log-probability [rows], or its log-density in the env's units.

    A leaf without a density counts with the probability that the actor gives it, which is 1 for a greedy one.
    """
    first = next(iter(action.values()))
    if distribution.parts:
        total = torch.zeros(len(first), device=first.device)
    else:
        total = distribution.log_prob(action)
    for name, marginal in head.by_leaf.items():
        if marginal.has_density or explore:
            if distribution.parts:
                total = total + marginal.sampled_log_prob(distribution.parts[name][1], action[name])
            if isinstance(marginal, Continuous):
                total = total - marginal.radius[marginal.radius > 0].log().sum().float()
    return total
