"""The sizes and the layers of DreamerV3's networks."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

WorldSize = Literal["1m", "12m", "25m", "50m", "100m", "200m", "400m"]

LATENTS = 32
BLOCKS = 8
# A normal distribution that is cut at two deviations has this much less deviation.
_CUT_CORRECTION = 1.1368


class Widths(NamedTuple):
    recurrent: int
    hidden: int
    classes: int
    """The number of classes of each latent, which is also the CNN's base depth."""

    @classmethod
    def of(cls, size: WorldSize) -> "Widths":
        hidden = {"1m": 64, "12m": 256, "25m": 384, "50m": 512, "100m": 768, "200m": 1024, "400m": 1536}[size]
        return cls(BLOCKS * hidden, hidden, hidden // 16)

    @property
    def state(self) -> int:
        """The size of the model's state: the recurrent one, followed by the one-hot latents."""
        return self.recurrent + LATENTS * self.classes


def symlog(values: Tensor) -> Tensor:
    return values.sign() * values.abs().log1p()


def symexp(values: Tensor) -> Tensor:
    return values.sign() * (values.abs().exp() - 1)


def initial_weights(*shape: int, fan_in: int, scale: float = 1.0) -> nn.Parameter:
    weights = nn.init.trunc_normal_(torch.empty(shape), a=-2, b=2)
    return nn.Parameter(weights * (scale * _CUT_CORRECTION / fan_in**0.5))


def dense(inputs: int, outputs: int, scale: float = 1.0, fan_in: int | None = None, bias: bool = True) -> nn.Linear:
    """Returns a linear layer. `fan_in` counts all inputs, if the layer is one part of a sum."""
    layer = nn.Linear(inputs, outputs, bias)
    layer.weight = initial_weights(outputs, inputs, fan_in=fan_in or inputs, scale=scale)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


def convolution(inputs: int, outputs: int) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, 5, padding=2)
    layer.weight = initial_weights(outputs, inputs, 5, 5, fan_in=25 * inputs)
    assert layer.bias is not None
    nn.init.zeros_(layer.bias)
    return layer


class Activation(nn.Module):
    """RMS normalisation of the last axis, and then SiLU."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.ones(width))

    def forward(self, values: Tensor) -> Tensor:
        return functional.silu(values * ((values * values).mean(-1, keepdim=True) + 1e-4).rsqrt() * self.scale)


def layers(inputs: int, width: int, count: int) -> nn.Sequential:
    stack = nn.Sequential()
    for depth in range(count):
        stack.extend([dense(width if depth else inputs, width), Activation(width)])
    return stack


def predictor(widths: Widths, count: int, outputs: int, scale: float = 1.0) -> nn.Sequential:
    """Returns `count` hidden layers and an output layer on the model's state."""
    return layers(widths.state, widths.hidden, count).append(dense(widths.hidden, outputs, scale))
