"""Distributions over a whole action, which is a dict from the name of each leaf to a tensor [..., elements]."""

from collections.abc import Callable, Iterable, Mapping
from functools import reduce

import torch
from torch import Tensor

from reinforge.capture import Noise
from reinforge.capture.named import Tensors
from reinforge.core.errors import SettingsError
from reinforge.policy.networks.distributions import Distribution


def total(terms: Iterable[Tensor]) -> Tensor:
    """Works like `sum`, without the operation that adds its start of 0."""
    return reduce(torch.add, terms)


class JointDistribution:
    """The base class of what a `network.head` returns. A subclass defines `sample`, `mode` and `log_prob`."""

    parts: Mapping[str, tuple[Distribution, Tensor]] = {}
    """Each leaf's distribution and its parameters, if the leaves are independent."""

    def sample(self, noise: Noise) -> Tensors:
        """Returns a random action, drawn with `noise.uniform(shape)` or `noise.normal(shape)`."""
        raise NotImplementedError

    def mode(self) -> Tensors:
        """Returns the greedy action."""
        raise NotImplementedError

    def log_prob(self, action: Tensors) -> Tensor:
        """Returns the log-probability of the whole action. The dict may have other entries too."""
        raise NotImplementedError

    def entropy(self, action: Tensors | None = None) -> Tensor:
        """Returns the entropy, or an estimate of it from an action that was sampled. Default: `-log_prob(action)`."""
        log_prob = self.log_prob(self._required(action))
        # The plain gradient of -log p averages to 0. This has the same value, and the gradient of the entropy.
        return -log_prob.detach() * (1 + log_prob - log_prob.detach())

    def _required(self, action: Tensors | None) -> Tensors:
        if action is None:
            raise SettingsError("algorithm: the parts of the action depend on each other, so call entropy(minibatch)")
        return action

    def given(self, action: Tensors) -> "JointDistribution":
        """Returns each part's distribution given the earlier parts of this action, if that is known."""
        return self

    def random(self, noise: Noise) -> Tensors:
        """Returns a random legal action, whatever the policy prefers."""
        return self.sample(noise)

    def random_log_prob(self, action: Tensors) -> Tensor:
        """Returns the log-probability with which `random` gives the action."""
        return self.log_prob(action)


class ActionDistribution(JointDistribution):
    """Independent distributions over the leaves of an action."""

    def __init__(self, parts: Mapping[str, tuple[Distribution, Tensor]]) -> None:
        self.parts = parts

    def sample(self, noise: Noise) -> Tensors:
        return {name: marginal.sample(parameters, noise) for name, (marginal, parameters) in self.parts.items()}

    def mode(self) -> Tensors:
        return {name: marginal.mode(parameters) for name, (marginal, parameters) in self.parts.items()}

    def random(self, noise: Noise) -> Tensors:
        return {name: marginal.random(parameters, noise) for name, (marginal, parameters) in self.parts.items()}

    def random_log_prob(self, action: Tensors) -> Tensor:
        return total(
            marginal.random_log_prob(parameters, action[name]) for name, (marginal, parameters) in self.parts.items()
        )

    def log_prob(self, action: Tensors) -> Tensor:
        return total(marginal.log_prob(parameters, action[name]) for name, (marginal, parameters) in self.parts.items())

    def entropy(self, action: Tensors | None = None) -> Tensor:
        return total(marginal.entropy(parameters) for marginal, parameters in self.parts.values())


Choose = Callable[[JointDistribution], Tensors]


class InTurn(JointDistribution):
    """The base of distributions whose parts are chosen one after another, each knowing the earlier ones."""

    def __init__(self, leaves: Iterable[str]) -> None:
        self._leaves = list(leaves)
        self._latest: tuple[Tensors, JointDistribution] | None = None

    def _in_turn(self, choose: Choose) -> Tensors:
        """Returns the action that `choose` makes of each part's distribution."""
        raise NotImplementedError

    def _given(self, action: Tensors) -> JointDistribution:
        raise NotImplementedError

    def sample(self, noise: Noise) -> Tensors:
        return self._in_turn(lambda part: part.sample(noise))

    def mode(self) -> Tensors:
        return self._in_turn(lambda part: part.mode())

    def random(self, noise: Noise) -> Tensors:
        return self._in_turn(lambda part: part.random(noise))

    def given(self, action: Tensors) -> JointDistribution:
        # A loss asks for the log-probability and the entropy of one action, and one pass serves both.
        if self._latest is None or any(action[name] is not known for name, known in self._latest[0].items()):
            self._latest = {name: action[name] for name in self._leaves}, self._given(action)
        return self._latest[1]

    def log_prob(self, action: Tensors) -> Tensor:
        return self.given(action).log_prob(action)

    def random_log_prob(self, action: Tensors) -> Tensor:
        return self.given(action).random_log_prob(action)

    def entropy(self, action: Tensors | None = None) -> Tensor:
        """Sums the entropy of each part, given the earlier parts of this action."""
        return self.given(self._required(action)).entropy(action)
