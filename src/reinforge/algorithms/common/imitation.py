"""Learning from the actions that a teacher has given for the policy's own states."""

import math

import torch
from torch import Tensor

from reinforge.algorithms.common.critics import huber
from reinforge.capture.named import Tensors, masked_mean
from reinforge.core.schedules import Schedule
from reinforge.learner import Learner
from reinforge.learner.batch import Batch
from reinforge.learner.minibatches import Samples
from reinforge.learner.minimizer import Minimizer
from reinforge.policy import NetworkPolicy
from reinforge.policy.guided import LABEL, LABELLED
from reinforge.policy.networks.continuous import Continuous, SquashedGaussian
from reinforge.policy.networks.distributions import Distribution
from reinforge.policy.networks.joint import JointDistribution

LOG_STD = -1.5
"""The deviation with which a policy explores around its teacher's continuous actions."""
# An error beyond this counts linearly, so that a rule's sharp switches are not blurred. Actions run from -1 to 1.
_SMALL_ERROR = 0.05
# A tanh only approaches its bounds, and has no gradient left near them.
_NEAR_BOUND = 0.995
# A policy that goes on to learn from rewards must still try other choices, which this leaves a few percent.
_ENTROPY_COEF = 0.3
_MINIBATCH = 256
_FEWEST_UPDATES = 5000
_RATE = 3e-3
_FINAL_RATE = 1e-4


def label_columns(policy: NetworkPolicy) -> list[str]:
    """Returns the names of the columns that the teacher fills."""
    return [LABELLED, *(LABEL + name for name in policy.action_names)]


def _distance(marginal: Distribution, parameters: Tensor, label: Tensor, entropy_coef: float, squared: bool) -> Tensor:
    """Returns how far one leaf's distribution is from the teacher's action, as [length, batch].

    A continuous one is judged by its greedy action. Its likelihood would shrink its deviation to nothing.
    """
    if not isinstance(marginal, Continuous):
        return -marginal.log_prob(parameters, label) - entropy_coef * marginal.entropy(parameters)
    if isinstance(marginal, SquashedGaussian):
        label = label.clamp(-_NEAR_BOUND, _NEAR_BOUND)
    error = marginal.mode(parameters) - label
    deviation = math.exp(LOG_STD)
    if squared:
        distance = 0.5 * (error / deviation).square().sum(-1)
    else:
        distance = _SMALL_ERROR * huber(error / _SMALL_ERROR).sum(-1) / deviation
    if isinstance(marginal, SquashedGaussian):
        distance = distance + 0.5 * (parameters.chunk(2, -1)[1] - LOG_STD).square().sum(-1)
    return distance


def imitation_loss(
    distribution: JointDistribution, minibatch: Tensors, entropy_coef: float = _ENTROPY_COEF, squared: bool = False
) -> Tensor:
    """Returns the mean distance from the teacher, over the steps for which it was asked.

    `squared` takes the square of a continuous error, in place of its Huber loss.
    """
    labels = {name.removeprefix(LABEL): column for name, column in minibatch.items() if name.startswith(LABEL)}
    parts = distribution.given(labels).parts
    if parts:
        distances = [_distance(*parts[name], labels[name], entropy_coef, squared) for name in parts]
        distance = torch.stack(distances).sum(0)
    else:
        distance = -distribution.log_prob(labels)
    return masked_mean(distance, minibatch["valid"] & minibatch[LABELLED])


def imitation_minimizer(
    learner: Learner, rate: float | Schedule, entropy_coef: float = _ENTROPY_COEF, max_grad_norm: float | None = 1.0
) -> Minimizer:
    """Returns the gradient step that brings the policy nearer to its teacher, on a minibatch from replay."""

    def loss(minibatch: Tensors) -> tuple[Tensor, Tensors]:
        return imitation_loss(Batch(minibatch, learner.policy).distribution, minibatch, entropy_coef), {}

    return learner.minimizer(
        loss, [learner.policy], rate, max_grad_norm=max_grad_norm, name="imitation", warms_up=False
    )


class Apprenticeship:
    """The start of a run with a teacher: the policy imitates on all states so far, as in DAgger (Ross et al. 2011)."""

    def __init__(self, learner: Learner, samples: Samples) -> None:
        assert learner.demands.lessons is not None
        self._learner = learner
        self._samples = samples
        self._length = learner.demands.lessons.imitating
        self._minimize = imitation_minimizer(learner, rate=0.0)

    def update(self) -> None:
        """Takes the gradient steps for the latest rollout."""
        progress = self._learner.progress
        # A short apprenticeship needs as many gradient steps as a long one, but must not learn a few rows by heart.
        total = min(max(self._length // 8, _FEWEST_UPDATES), self._length)
        first = total * progress.before // self._length
        last = total * min(progress.steps, self._length) // self._length
        for update, minibatch in enumerate(self._samples.sample(_MINIBATCH, last - first), first):
            rate = _RATE + (_FINAL_RATE - _RATE) * update / total
            self._minimize.rate.fill_(rate)
            self._learner.log("imitation_learning_rate", rate)
            self._minimize(minibatch)
