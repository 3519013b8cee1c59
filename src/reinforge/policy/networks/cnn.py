"""Convolutional encoders for images and grids."""

import math
from typing import Literal

import torch
from torch import Tensor, nn

from reinforge.core.errors import SettingsError
from reinforge.policy.networks.layers import initialized, linear, normalization
from reinforge.policy.networks.spec import Network

_NATURE_SMALLEST_SIDE = 36
_NATURE_STRIDE = 8
Dense = Literal["plain", "noisy", "none"]
"""The kind of layer that follows the convolutions."""


class _Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        first = nn.Conv2d(channels, channels, 3, padding=1)
        second = nn.Conv2d(channels, channels, 3, padding=1)
        self.layers = nn.Sequential(nn.ReLU(), first, nn.ReLU(), second)

    def forward(self, image: Tensor) -> Tensor:
        change: Tensor = self.layers(image)
        return image + change


def _padding_to_cover(side: int) -> int:
    """Returns the padding at each end with which the nature CNN's strides reach the last pixel."""
    return math.ceil((_NATURE_SMALLEST_SIDE - side) % _NATURE_STRIDE / 2)


def _nature(channels: int, padding: tuple[int, int], network: Network) -> list[nn.Module]:
    """Returns the convolutions of Mnih et al. 2015."""
    return [
        initialized(nn.Conv2d(channels, 32, 8, stride=4, padding=padding), network),
        nn.ReLU(),
        initialized(nn.Conv2d(32, 64, 4, stride=2), network),
        nn.ReLU(),
        initialized(nn.Conv2d(64, 64, 3, stride=1), network),
        nn.ReLU(),
    ]


def _residual(channels: int) -> list[nn.Module]:
    """Returns IMPALA's deep network (Espeholt et al. 2018, fig. 3)."""
    layers: list[nn.Module] = []
    for inputs, outputs in [(channels, 16), (16, 32), (32, 32)]:
        layers += [
            nn.Conv2d(inputs, outputs, 3, padding=1),
            nn.MaxPool2d(3, 2, 1),
            _Residual(outputs),
            _Residual(outputs),
        ]
    return [*layers, nn.ReLU()]


def _grid(channels: int, side: int, network: Network) -> list[nn.Module]:
    """Returns one convolution at full size, then ones that halve the sides until they are at most 8."""
    layers: list[nn.Module] = [initialized(nn.Conv2d(channels, 16, 3, padding=1), network), nn.ReLU()]
    channels = 16
    while side > 8:
        layers += [initialized(nn.Conv2d(channels, 32, 3, stride=2, padding=1), network), nn.ReLU()]
        channels = 32
        side = math.ceil(side / 2)
    return layers


def image_sides(shape: tuple[int, ...]) -> tuple[bool, tuple[int, ...]]:
    """Returns whether an image has its channels last, and its height and width."""
    if len(shape) > 2 and shape[-1] <= shape[-3]:
        return True, shape[-3:-1]
    return False, shape[-2:]


def arranged(images: Tensor) -> Tensor:
    """Reorders to [batch, height, width, channels], in which convolutions are fastest. It is cheapest on uint8."""
    channels_last, sides = image_sides(images.shape[1:])
    if channels_last:
        images = images.movedim(-1, -3)
    return images.reshape(images.shape[0], -1, *sides).permute(0, 2, 3, 1)


class CNN(nn.Module):
    """Encodes [batch, ..., height, width] or [batch, ..., height, width, channels]. Further axes become channels."""

    def __init__(self, name: str, shape: tuple[int, ...], network: Network, dense: Dense, pads: bool) -> None:
        super().__init__()
        channels_last, sides = image_sides(shape)
        channels = math.prod(shape) // math.prod(sides)
        fits_nature = min(sides) >= _NATURE_SMALLEST_SIDE
        if network.cnn != "auto":
            kind = network.cnn
        elif fits_nature:
            kind = "nature"
        else:
            kind = "grid"
        if kind == "nature" and not fits_nature:
            raise SettingsError(
                f"network.cnn: nature needs sides of {_NATURE_SMALLEST_SIDE} or more, but {name} has the shape "
                f"{shape}. Use grid or residual."
            )
        order = "last" if channels_last else "first"
        self.description = f"{kind} CNN, {channels} channels {order}"
        if kind == "grid":
            layers = _grid(channels, max(sides), network)
            width = 128
        elif kind == "nature":
            padding = (_padding_to_cover(sides[0]), _padding_to_cover(sides[1])) if pads else (0, 0)
            layers = _nature(channels, padding, network)
            width = 512
        else:
            layers = _residual(channels)
            width = 256
        self.convolutions = nn.Sequential(*layers)
        with torch.no_grad():
            flat = self.convolutions(torch.zeros(1, channels, *sides)).numel()
        self.width = width
        self.dense = nn.Sequential()
        if dense != "none":
            layer = linear(flat, width, network, noisy=dense == "noisy")
            self.dense.extend([layer, *normalization(width, network.norm), nn.ReLU()])

    def forward(self, images: Tensor) -> Tensor:
        """Returns features [batch, size] for images [batch, height, width, channels], as `arranged` gives them."""
        features = self.convolutions(images.permute(0, 3, 1, 2))
        dense: Tensor = self.dense(features.permute(0, 2, 3, 1).flatten(1))
        return dense
