"""Plain layers, built as the network settings say."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import pairwise
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from reinforge.capture import Noise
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


def initialized(layer: Layer, network: Network, gain: float = 2**0.5) -> Layer:
    if network.initialization == "orthogonal":
        nn.init.orthogonal_(layer.weight, gain)
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)
    return layer


_weight_noise: ContextVar[Noise | None] = ContextVar("weight_noise", default=None)


@contextmanager
def weight_noise(noise: Noise | None) -> Iterator[None]:
    """Noisy layers draw from `noise` inside this. Elsewhere they use their mean weights."""
    token = _weight_noise.set(noise)
    try:
        yield
    finally:
        _weight_noise.reset(token)


_bfloat16: ContextVar[bool] = ContextVar("bfloat16", default=False)


@contextmanager
def bfloat16(enabled: bool) -> Iterator[None]:
    """Inside this, the layers that `in_precision` calls multiply in bfloat16."""
    token = _bfloat16.set(enabled)
    try:
        yield
    finally:
        _bfloat16.reset(token)


def in_precision(layers: Callable[[], Tensor], device: torch.device) -> Tensor:
    """For the wide layers only: memory, distributions and losses need float32."""
    if not _bfloat16.get():
        return layers()
    with torch.autocast(device.type, torch.bfloat16, cache_enabled=False):
        return layers().float()


class NoisyLinear(nn.Linear):
    """Factorised Gaussian noise of a learned size on the weights (Fortunato et al. 2018), drawn anew for each row."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        self.weight_spread = nn.Parameter(torch.full_like(self.weight, 0.5 / inputs**0.5))
        self.bias_spread = nn.Parameter(torch.full_like(self.bias, 0.5 / inputs**0.5))

    def forward(self, input: Tensor) -> Tensor:
        mean = super().forward(input)
        if (noise := _weight_noise.get()) is None:
            return mean
        before, after = (it.sign() * it.abs().sqrt() for it in (noise.normal(input.shape), noise.normal(mean.shape)))
        return mean + after * functional.linear(input * before, self.weight_spread, self.bias_spread)


def linear(inputs: int, outputs: int, network: Network, gain: float = 2**0.5, noisy: bool = False) -> nn.Linear:
    return initialized((NoisyLinear if noisy else nn.Linear)(inputs, outputs), network, gain)


def mlp(widths: Sequence[int], network: Network, noisy: bool = False) -> nn.Sequential:
    """From `widths[0]` to `widths[-1]`, with an activation after every layer."""
    layers = nn.Sequential()
    for inputs, outputs in pairwise(widths):
        layers.extend([linear(inputs, outputs, network, noisy=noisy), _ACTIVATIONS[network.activation]()])
    return layers
