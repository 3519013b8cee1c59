"""An output layer that gives each discrete action a value."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from reinforge.capture import Noise
from reinforge.core.registry import register
from reinforge.core.settings import Count
from reinforge.policy.networks.distributions import Choice, Distribution, is_legal
from reinforge.policy.networks.layers import linear, mlp
from reinforge.policy.networks.spec import PolicySpec
from reinforge.spaces.leaves import Space

_SAMPLED_EPSILON = 0.05


@register("distribution", "q_values")
class QValues(Choice):
    """Action values. An action with several elements is worth the sum of their values (Tavakoli et al. 2018)."""

    def __init__(self, space: Space, dueling: bool = False, quantiles: Count = 1) -> None:
        super().__init__(space)
        self._slots = self.size
        self._dueling = dueling
        self._quantiles = quantiles
        values_per_quantile = self._slots + 1 if dueling else self._slots
        self.size = quantiles * values_per_quantile
        self.outputs_per_choice = quantiles

    def holds_state_value(self) -> Tensor:
        """Returns which of the outputs are the state's value, and not an action's advantage."""
        return (torch.arange(self.size) % (self._slots + 1) == 0) & self._dueling

    def quantiles(self, outputs: Tensor) -> Tensor:
        """Returns [..., quantiles, actions]. Dueling adds the state's value to centred advantages."""
        values = torch.unflatten(outputs, -1, (self._quantiles, -1))
        if not self._dueling:
            return values
        value = values[..., :1]
        advantages = values[..., 1:]
        return value + advantages - advantages.mean(-1, keepdim=True)

    def prepare(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        values = self.quantiles(outputs)
        if self._quantiles > 1:
            return self.scores(values.mean(-2), mask)
        return self.scores(values.squeeze(-2), mask)

    def sample(self, parameters: Tensor, noise: Noise) -> Tensor:
        """Samples epsilon-greedily, since values have no natural temperature for a softmax."""
        best = self.mode(parameters)
        return torch.where(noise.uniform(best.shape) < _SAMPLED_EPSILON, self.random(parameters, noise), best)

    def sampled_log_prob(self, parameters: Tensor, action: Tensor) -> Tensor:
        at_random = _SAMPLED_EPSILON / is_legal(parameters).sum(-1)
        return (at_random + (1 - _SAMPLED_EPSILON) * (action == self.mode(parameters))).log().sum(-1)

    def value_of(self, outputs: Tensor, action: Tensor) -> Tensor:
        """Returns the quantiles of one action's value, as [..., quantiles]."""
        scores = self.scores(self.quantiles(outputs), None)
        return self.pick(scores, action[..., None, :].expand(scores.shape[:-1]))


class DuelingStreams(nn.Module):
    """An output layer in which the state's value and the advantages each have a hidden layer (Wang et al. 2016)."""

    order: Tensor

    def __init__(self, leaves: Sequence[Distribution], features: int, width: int, spec: PolicySpec) -> None:
        super().__init__()
        is_value = torch.cat([leaf.holds_state_value() for leaf in leaves if isinstance(leaf, QValues)])

        def stream(outputs: int) -> nn.Sequential:
            hidden = mlp([features, width], spec.network, spec.noisy)
            return nn.Sequential(*hidden, linear(width, outputs, spec.network, gain=0.01, noisy=spec.noisy))

        self.value = stream(int(is_value.sum()))
        self.advantage = stream(int((~is_value).sum()))
        self.register_buffer("order", (~is_value).int().argsort(stable=True).argsort(), persistent=False)

    def forward(self, features: Tensor) -> Tensor:
        return torch.cat([self.value(features), self.advantage(features)], -1).index_select(-1, self.order)
