"""A pointer is a discrete action that picks an item of a set, or a node of a graph (Vinyals et al. 2015).

The body appends the features of those items to its own, so that algorithms pass one tensor to the head in either case.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from reinforge.policy.networks.collections import Encoded
from reinforge.policy.networks.layers import linear
from reinforge.policy.networks.spec import PolicySpec


class Candidates(NamedTuple):
    """The items of all collections that are pointed at, on one axis."""

    items: Tensor
    owner: Tensor
    """The number of each item's collection, from 1, or 0 for padding."""
    place: Tensor
    """Each item's place in its collection."""


def packed(collections: list[Encoded]) -> Tensor:
    """Returns the candidates as one vector for each row."""
    parts = []
    for number, (items, exists) in enumerate(collections, 1):
        index = torch.arange(exists.shape[1], device=exists.device).float().expand(exists.shape)
        parts.append(torch.cat([items.float(), torch.stack([exists.float() * number, index], -1)], -1))
    return torch.cat(parts, 1).flatten(1)


def unpacked(features: Tensor, size: int, width: int) -> tuple[Tensor, Candidates]:
    """Splits a body's result into its own `size` features, and the candidates."""
    rest = torch.unflatten(features[..., size:], -1, (-1, width + 2))
    return features[..., :size], Candidates(rest[..., :width], rest[..., width], rest[..., width + 1].detach().long())


class Pointer(nn.Module):
    """Gives each item `outputs` numbers, from its own features and from those of the whole observation."""

    def __init__(self, spec: PolicySpec, leaf: str, choices: int, features: int, outputs: int) -> None:
        super().__init__()
        network = spec.network
        width = spec.network.item_size
        self._owner = spec.pointed_at.index(spec.pointers[leaf].name) + 1
        self._choices = choices
        self.query = linear(features, width, network, gain=1.0, noisy=spec.noisy)
        self.key = linear(width, width, network, gain=1.0, noisy=spec.noisy)
        self.score = linear(width, outputs, network, gain=0.01, noisy=spec.noisy)

    def _own(self, candidates: Candidates) -> Tensor:
        return (candidates.owner == self._owner) & (candidates.place < self._choices)

    def _by_choice(self, values: Tensor, candidates: Candidates) -> Tensor:
        """Arranges values [..., outputs, candidates] as [..., outputs, choices], with 0 where there is no item."""
        index = candidates.place.clamp(max=self._choices - 1)[..., None, :].expand(values.shape)
        values = torch.where(self._own(candidates)[..., None, :], values, 0.0)
        return values.new_zeros(*values.shape[:-1], self._choices).scatter_add(-1, index, values)

    def forward(self, features: Tensor, candidates: Candidates) -> Tensor:
        """Returns the numbers of each choice, as [..., outputs, choices], given features [..., size]."""
        scores = self.score((self.key(candidates.items) + self.query(features)[..., None, :]).relu())
        return self._by_choice(scores.transpose(-1, -2), candidates)

    def exists(self, candidates: Candidates) -> Tensor:
        """Returns which choices have an item, as booleans [..., choices]."""
        return self._by_choice(torch.ones_like(candidates.owner)[..., None, :], candidates)[..., 0, :] > 0

    def centred(self, scores: Tensor, candidates: Candidates) -> Tensor:
        """Subtracts the mean over the items that exist, so that a later mean over all choices is 0."""
        exists = self.exists(candidates)[..., None, :].to(scores.dtype)
        return scores - exists * scores.sum(-1, keepdim=True) / exists.sum(-1, keepdim=True).clamp(min=1)

    def legal(self, candidates: Candidates, mask: Tensor | None) -> Tensor:
        """Allows the items that exist and that the mask allows. If there is none, the mask alone decides."""
        legal = self.exists(candidates)
        if mask is None:
            otherwise = torch.arange(self._choices, device=legal.device) == 0
        else:
            legal = legal & mask
            otherwise = mask
        return legal | (otherwise & ~legal.any(-1, keepdim=True))

    def picked(self, candidates: Candidates, action: Tensor) -> Tensor:
        """Returns the features of the item that the action [..., 1] picks."""
        is_picked = self._own(candidates) & (candidates.place == action)
        return torch.where(is_picked[..., None], candidates.items, 0).sum(-2)
