"""The encoder of DreamerV3, which turns an observation of vectors and images into one embedding."""

import math
from collections.abc import Mapping
from itertools import pairwise

import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.nn import functional

from reinforge.capture.named import Tensors
from reinforge.policy.networks.cnn import arranged, image_sides
from reinforge.policy.networks.floats import AsFloats
from reinforge.policy.networks.spec import PolicySpec
from reinforge.policy.networks.world_layers import Activation, Widths, convolution, layers, symlog
from reinforge.spaces.leaves import Space, choices, is_image

PREVIOUS_ACTION = "previous_action"

_DEPTHS = 2, 3, 4, 4
_SMALLEST_SIDE = 4


def is_binary(space: Space) -> bool:
    return isinstance(space, spaces.MultiBinary) or space.dtype == bool


class Picture:
    """The layout of one image, and the stages of its convolutions. Each stage halves the sides."""

    def __init__(self, space: Space, widths: Widths) -> None:
        shape = space.shape or ()
        _, self.sides = image_sides(shape)
        self.channels = math.prod(shape) // math.prod(self.sides)
        stages = min(max(int(math.log2(min(self.sides) / _SMALLEST_SIDE)), 1), len(_DEPTHS))
        self.depths = [factor * widths.classes for factor in _DEPTHS[:stages]]
        self.smallest = [math.ceil(side / 2**stages) for side in self.sides]
        """The sides after the last stage."""
        self.size = math.prod(self.smallest) * self.depths[-1]


class _ImageEncoder(nn.Module):
    def __init__(self, picture: Picture) -> None:
        super().__init__()
        self.picture = picture
        self.convolutions = nn.ModuleList(convolution(*pair) for pair in pairwise([picture.channels, *picture.depths]))
        self.activations = nn.ModuleList(map(Activation, picture.depths))

    def forward(self, image: Tensor) -> Tensor:
        picture = self.picture
        features = arranged(image).contiguous() - 0.5
        # Pooling would drop an odd row.
        below, right = (-side % 2 ** len(picture.depths) for side in picture.sides)
        if below or right:
            features = functional.pad(features, (0, 0, 0, right, 0, below))
        for convolve, activate in zip(self.convolutions, self.activations, strict=True):
            pooled = functional.max_pool2d(convolve(features.permute(0, 3, 1, 2)), 2)
            features = activate(pooled.permute(0, 2, 3, 1))
        return features.flatten(1)


class WorldEncoder(nn.Module):
    """Gives the embedding, followed by the previous action. It sees an action mask too, to help predict it."""

    def __init__(self, spec: PolicySpec, inputs: Mapping[str, Space]) -> None:
        super().__init__()
        assert spec.world_model is not None
        widths = self.widths = Widths.of(spec.world_model)
        self.observed = {name: space for name, space in inputs.items() if name != PREVIOUS_ACTION}
        seen = dict(self.observed)
        if spec.agent.mask:
            seen["mask"] = spaces.MultiBinary(spec.agent.mask_size)
        self.names = [*seen, PREVIOUS_ACTION]
        self.as_floats = {name: AsFloats(space) for name, space in seen.items()}
        self.converters = nn.ModuleList(self.as_floats.values())
        images = [name for name, space in seen.items() if is_image(space) and spec.network.cnn != "none"]
        self.pictures = {name: Picture(seen[name], widths) for name in images}
        self.images = nn.ModuleList(map(_ImageEncoder, self.pictures.values()))
        self._vectors = [name for name in seen if name not in self.pictures]
        self._numbers = [name for name in self._vectors if not (is_binary(seen[name]) or choices(seen[name]))]
        embedding_size = sum(picture.size for picture in self.pictures.values())
        if self._vectors:
            self.vectors = layers(sum(self.as_floats[name].size for name in self._vectors), widths.hidden, 3)
            embedding_size += widths.hidden
        # The connector adds a flag to the action.
        self.output_sizes = embedding_size, math.prod(inputs[PREVIOUS_ACTION].shape or ()) - 1
        self.size = sum(self.output_sizes)

    def describe(self) -> dict[str, str]:
        """Returns for each input the name of what encodes it."""
        described = dict.fromkeys(self._vectors, "dense layers") | dict.fromkeys(self.pictures, "CNN")
        return described | {PREVIOUS_ACTION: "the recurrent model"}

    def flat(self, name: str, leaf: Tensor) -> Tensor:
        """Returns a leaf [rows, ...] that is no image as the layers get it. That is also what the decoder predicts."""
        floats: Tensor = self.as_floats[name](leaf).reshape(leaf.shape[0], -1)
        return symlog(floats) if name in self._numbers else floats

    def forward(self, inputs: Tensors) -> Tensor:
        pairs = zip(self.pictures, self.images, strict=True)
        parts = [encode(self.as_floats[name](inputs[name])) for name, encode in pairs]
        if self._vectors:
            parts.append(self.vectors(torch.cat([self.flat(name, inputs[name]) for name in self._vectors], 1)))
        return torch.cat([*parts, inputs[PREVIOUS_ACTION][:, :-1]], 1)
