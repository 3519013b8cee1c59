"""An action together with the numbers behind it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reinforge.capture.named import Tensors
from reinforge.policy.networks.continuous import Continuous
from reinforge.policy.networks.distributions import Categorical, Choice, is_legal
from reinforge.policy.networks.head import Head
from reinforge.policy.networks.joint import JointDistribution
from reinforge.policy.networks.q_values import QValues
from reinforge.spaces.leaves import Array, Arrays

_LOG_PROB = "reasons/log_prob"
_VALUE = "reasons/value"
_PROBABILITIES = "reasons/probabilities/"
_Q_VALUES = "reasons/q_values/"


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
    return scores.reshape(-1, *marginal.shape, marginal.values)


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
        name: _by_element(marginal, torch.where(is_legal(scores), scores, -torch.inf))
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
                total = total - torch.where(marginal.radius > 0, marginal.radius, 1).log().sum().float()
    return total


def reasons_of(
    distribution: JointDistribution, head: Head, action: Tensors, explore: bool, value: Tensor | None
) -> Tensors:
    """Returns the numbers of a `Decision` as named tensors [rows, ...]."""
    q_values = q_values_of(distribution)
    distribution = distribution.given(action)
    reasons = {_LOG_PROB: log_prob_of(distribution, head, action, explore)}
    reasons |= {_PROBABILITIES + name: values for name, values in probabilities_of(distribution).items()}
    reasons |= {_Q_VALUES + name: values for name, values in q_values.items()}
    if value is not None:
        reasons[_VALUE] = value
    return reasons


def decision_of(action: Any, reasons: Arrays, reward_unit: float, in_form: Callable[[Array], Any]) -> Decision:
    """Returns a decision, given the arrays that `reasons_of` names. `in_form` arranges each as the user gets it."""
    probabilities = {}
    q_values = {}
    for name, values in reasons.items():
        if name.startswith(_PROBABILITIES):
            probabilities[name.removeprefix(_PROBABILITIES)] = in_form(values)
        elif name.startswith(_Q_VALUES):
            q_values[name.removeprefix(_Q_VALUES)] = in_form(values * reward_unit)
    value = None
    if _VALUE in reasons and not np.isnan(reasons[_VALUE]).any():
        value = in_form(reasons[_VALUE] * reward_unit)
    return Decision(action, in_form(reasons[_LOG_PROB]), probabilities or None, q_values or None, value)
