"""Plain layers, built as the network settings say."""

from collections.abc import Sequence
from itertools import pairwise
from typing import TypeVar

from torch import nn

from reinforge.policy.spec import Network

Layer = TypeVar("Layer", nn.Linear, nn.Conv2d)

_ACTIVATIONS: dict[str | None, type[nn.Module]] = {
    "tanh": nn.Tanh,
    "relu": nn.ReLU,
    "elu": nn.ELU,
    "silu": nn.SiLU,
    "gelu": nn.GELU,
    "leaky_relu": nn.LeakyReLU,
}


def initialized(layer: Layer, network: Network, gain: float = 2**0.5) -> Layer:
    if network.initialization == "orthogonal":
        nn.init.orthogonal_(layer.weight, gain)
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)
    return layer


def linear(inputs: int, outputs: int, network: Network, gain: float = 2**0.5) -> nn.Linear:
    return initialized(nn.Linear(inputs, outputs), network, gain)


def mlp(widths: Sequence[int], network: Network) -> nn.Sequential:
    """From `widths[0]` to `widths[-1]`, with an activation after every layer."""
    layers = nn.Sequential()
    for inputs, outputs in pairwise(widths):
        layers.extend([linear(inputs, outputs, network), _ACTIVATIONS[network.activation]()])
    return layers
