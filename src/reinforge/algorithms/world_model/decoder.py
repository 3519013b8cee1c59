"""Predicts the observation from the world model's state."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from reinforge.capture.named import Tensors
from reinforge.policy.networks.cnn import arranged
from reinforge.policy.networks.distributions import Categorical
from reinforge.policy.networks.world_encoder import Picture, WorldEncoder, is_binary
from reinforge.policy.networks.world_layers import Activation, Widths, convolution, dense, predictor, symexp


def binary_loss(logits: Tensor, target: Tensor) -> Tensor:
    """Returns the cross-entropy of each element, whose target may lie between 0 and 1."""
    return functional.softplus(logits) - target * logits


class _ImageDecoder(nn.Module):
    def __init__(self, picture: Picture, widths: Widths) -> None:
        super().__init__()
        self.picture = picture
        depths = picture.depths[::-1]
        self.start = dense(widths.state, picture.size)
        self.activations = nn.ModuleList(map(Activation, depths))
        self.convolutions = nn.ModuleList(convolution(*pair) for pair in pairwise([*depths, picture.channels]))

    def forward(self, states: Tensor) -> Tensor:
        """Returns images [rows, height, width, channels], from 0 to 1."""
        features: Tensor = torch.unflatten(self.start(states), 1, (*self.picture.smallest, -1))
        for activate, convolve in zip(self.activations, self.convolutions, strict=True):
            doubled = activate(features)[:, :, None, :, None].expand(-1, -1, 2, -1, 2, -1).flatten(3, 4).flatten(1, 2)
            features = convolve(doubled.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        height, width = self.picture.sides
        return features[:, :height, :width].sigmoid()


class Decoder(nn.Module):
    """States and leaves have a single leading axis."""

    def __init__(self, encoder: WorldEncoder, widths: Widths) -> None:
        super().__init__()
        # The tuple keeps the encoder from being registered as a submodule.
        self._encoder = (encoder,)
        self.images = nn.ModuleList(_ImageDecoder(picture, widths) for picture in encoder.pictures.values())
        vectors = {name: space for name, space in encoder.observed.items() if name not in encoder.pictures}
        self._sizes = {name: encoder.as_floats[name].size for name in vectors}
        self._binary = [name for name, space in vectors.items() if is_binary(space)]
        self._choices = {name: Categorical(space) for name, space in vectors.items() if encoder.as_floats[name].one_hot}
        self.choices = nn.ModuleList(self._choices.values())
        if vectors:
            self.vectors = predictor(widths, 3, sum(self._sizes.values()))

    def forward(self, states: Tensor) -> Tensors:
        """Returns each image, and for each other leaf its logits or its numbers after symlog."""
        outputs = {name: decode(states) for name, decode in zip(self._encoder[0].pictures, self.images, strict=True)}
        if self._sizes:
            outputs |= zip(self._sizes, self.vectors(states).split(list(self._sizes.values()), 1), strict=True)
        return outputs

    def loss(self, states: Tensor, inputs: Tensors) -> Tensor:
        """Returns each row's loss, summed over all that it observes."""
        (encoder,) = self._encoder
        losses = []
        for name, output in self(states).items():
            leaf = inputs[name]
            if name in encoder.pictures:
                losses.append((output - arranged(encoder.as_floats[name](leaf))).square().flatten(1).sum(1))
            elif name in self._choices:
                choice = self._choices[name]
                losses.append(-choice.log_prob(choice.prepare(output, None), choice.from_env(leaf)))
            elif name in self._binary:
                losses.append(binary_loss(output, encoder.flat(name, leaf)).sum(1))
            else:
                losses.append((output - encoder.flat(name, leaf)).square().sum(1))
        return torch.stack(losses).sum(0)

    def beside(self, states: Tensor, inputs: Tensors) -> Tensors:
        """Returns for each leaf its real values and those that the states stand for, as [2, rows, ...].

        An image is [height, width, channels] from 0 to 1. Any other leaf is in its own units, and a bit a probability.
        """
        (encoder,) = self._encoder
        pairs = {}
        for name, output in self(states).items():
            real = inputs[name]
            if name in encoder.pictures:
                real = arranged(encoder.as_floats[name](real))
            elif name in self._choices:
                choice = self._choices[name]
                output = choice.to_env(choice.mode(choice.prepare(output, None)))
            elif name in self._binary:
                output = output.sigmoid()
            else:
                output = symexp(output) * (255 if encoder.as_floats[name].pixels else 1)
            pairs[name] = torch.stack([real.float(), output.float().reshape(real.shape)])
        return pairs
