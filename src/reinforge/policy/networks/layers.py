"""Plain layers, built as the network settings say."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from reinforge.core.errors import SettingsError
from reinforge.policy.networks.modes import WEIGHT_NOISE
from reinforge.policy.networks.spec import Network

Layer = TypeVar("Layer", nn.Linear, nn.Conv2d)

_ACTIVATIONS: dict[str | None, type[nn.Module]] = {
    "tanh": nn.Tanh,
    "relu": nn.ReLU,
    "elu": nn.ELU,
    "silu": nn.SiLU,
    "gelu": nn.GELU,
    "leaky_relu": nn.LeakyReLU,
}
# A constant observation is normalised to 0, where a ReLU has no gradient. Any other input rounds this bias away.
_JUST_ABOVE_ZERO = 1e-15


def initialized(layer: Layer, network: Network, gain: float = 2**0.5) -> Layer:
    """Returns the layer, with orthogonal weights of this gain and a bias of 0 if the settings ask for that."""
    if network.initialization == "orthogonal":
        nn.init.orthogonal_(layer.weight, gain)
        if layer.bias is not None:
            nn.init.constant_(layer.bias, _JUST_ABOVE_ZERO if gain > 1 else 0)
    return layer


def _signed_root(values: Tensor) -> Tensor:
    return values.sign() * values.abs().sqrt()


class NoisyLinear(nn.Linear):
    """Factorised Gaussian noise of a learned size on the weights (Fortunato et al. 2018), drawn anew for each row."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        self.weight_spread = nn.Parameter(torch.full_like(self.weight, 0.5 / inputs**0.5))
        self.bias_spread = nn.Parameter(torch.full_like(self.bias, 0.5 / inputs**0.5))

    def forward(self, input: Tensor) -> Tensor:
        mean = super().forward(input)
        noise = WEIGHT_NOISE.get()
        if noise is None:
            return mean
        input_noise = noise.normal(input.shape)
        output_noise = noise.normal(mean.shape)
        before = _signed_root(input_noise)
        after = _signed_root(output_noise)
        return mean + after * functional.linear(input * before, self.weight_spread, self.bias_spread)


def linear(inputs: int, outputs: int, network: Network, gain: float = 2**0.5, noisy: bool = False) -> nn.Linear:
    """Returns a plain or noisy linear layer, initialised as the settings say."""
    kind = NoisyLinear if noisy else nn.Linear
    return initialized(kind(inputs, outputs), network, gain)


class BatchNorm(nn.BatchNorm1d):
    """Batch normalisation of the last axis, over all the others."""

    def __init__(self, width: int) -> None:
        super().__init__(width, momentum=0.01)

    def forward(self, input: Tensor) -> Tensor:
        if self.training and input.shape[:-1].numel() == 1:
            raise SettingsError("network.norm: batch normalisation needs more than one row in each minibatch")
        return super().forward(input.reshape(-1, input.shape[-1])).reshape(input.shape)


_NORMS: dict[str | None, Callable[[int], nn.Module]] = {
    "layer": nn.LayerNorm,
    "batch": BatchNorm,
    "rms": partial(nn.RMSNorm, eps=1e-6),
}


def normalization(width: int, norm: str | None) -> list[nn.Module]:
    """Returns the layer, or none. An identity in its place would change the names of stored weights."""
    if norm in _NORMS:
        return [_NORMS[norm](width)]
    return []


def activation(network: Network) -> nn.Module:
    return _ACTIVATIONS[network.activation]()


def mlp(widths: Sequence[int], network: Network, noisy: bool = False) -> nn.Sequential:
    """Returns layers from `widths[0]` to `widths[-1]`, with any normalisation and an activation after each."""
    layers = nn.Sequential()
    for inputs, outputs in pairwise(widths):
        layer = linear(inputs, outputs, network, noisy=noisy)
        layers.extend([layer, *normalization(outputs, network.norm), activation(network)])
    return layers
