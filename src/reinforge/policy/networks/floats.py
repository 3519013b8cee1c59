"""Turns a leaf of the observation into the floats that layers take."""

import math

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from reinforge.spaces.leaves import Space, choices, holds_pixels


class AsFloats(nn.Module):
    """Scales pixels to [0, 1], makes Discrete and MultiDiscrete values one flat one-hot vector, and casts the rest."""

    element: Tensor
    value: Tensor

    def __init__(self, space: Space) -> None:
        super().__init__()
        self.pixels = holds_pixels(space)
        self.one_hot = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
        self.size = math.prod(space.shape or ())
        """The number of floats that each row gives."""
        if self.one_hot:
            starts, counts = (array.ravel() for array in choices(space) or ())
            values = np.concatenate([start + np.arange(count) for start, count in zip(starts, counts, strict=True)])
            self.size = len(values)
            self.register_buffer("element", torch.tensor(np.repeat(np.arange(len(counts)), counts)), persistent=False)
            self.register_buffer("value", torch.tensor(values), persistent=False)

    def forward(self, leaf: Tensor) -> Tensor:
        if self.one_hot:
            return (leaf.long().reshape(leaf.shape[0], -1).index_select(1, self.element) == self.value).float()
        return leaf / 255 if self.pixels else leaf.float()
