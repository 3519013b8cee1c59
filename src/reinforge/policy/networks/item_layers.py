"""The layers that relate a collection's items to each other. All take items [rows, count, width]."""

import torch
from torch import Tensor, nn

from reinforge.policy.networks.distributions import ILLEGAL

_HEAD_WIDTH = 8
_MOST_HEADS = 4


def two_layers(inputs: int, inner: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, inner), nn.ReLU(), nn.Linear(inner, outputs))


class Attention(nn.Module):
    """A transformer layer without positions, so that the order of the items does not matter."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self._heads = next(heads for heads in (_MOST_HEADS, 2, 1) if width % (heads * _HEAD_WIDTH) == 0 or heads == 1)
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.update = nn.Sequential(nn.LayerNorm(width), *two_layers(width, 2 * width, width))

    def forward(self, items: Tensor, visible: Tensor) -> Tensor:
        """Returns the updated items. `visible` [rows, 1 or count, count] says which items each one attends to."""
        query, key, value = self.project(items).unflatten(-1, (3, self._heads, -1)).permute(2, 0, 3, 1, 4).unbind()
        scores = torch.where(visible[:, None], (query * query.shape[-1] ** -0.5) @ key.transpose(-1, -2), ILLEGAL)
        items = items + self.merge((scores.softmax(-1) @ value).transpose(1, 2).flatten(2))
        updated: Tensor = items + self.update(items)
        return updated


class MessagePassing(nn.Module):
    """Each node sums the messages on its incoming edges, and apart from those the messages on its outgoing ones."""

    def __init__(self, width: int, edge_features: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.message = nn.Sequential(nn.Linear(2 * width + edge_features, 2 * width), nn.ReLU())
        self.update = two_layers(3 * width, width, width)

    def forward(self, nodes: Tensor, edges: list[Tensor], links: Tensor, is_edge: Tensor) -> Tensor:
        """Returns the updated nodes [rows, nodes, width]. `links` [rows, edges, 2] has each edge's source and target,
        and `is_edge` [rows, edges] marks those that are not padding. `edges` holds their features, or is empty.
        """
        normed = self.norm(nodes)
        source, target = (ends[..., None].expand(-1, -1, nodes.shape[-1]) for ends in links.unbind(-1))
        messages = self.message(torch.cat([normed.gather(1, source), normed.gather(1, target), *edges], -1))
        onward, back = torch.where(is_edge[..., None], messages, 0.0).to(nodes.dtype).chunk(2, -1)
        incoming = torch.zeros_like(nodes).scatter_add(1, target, onward)
        outgoing = torch.zeros_like(nodes).scatter_add(1, source, back)
        updated: Tensor = nodes + self.update(torch.cat([normed, incoming, outgoing], -1))
        return updated


class Convolution(nn.Module):
    """Mixes each item of a text with the ones that stand `gap` places before and after it."""

    def __init__(self, width: int, gap: int) -> None:
        super().__init__()
        self._gap = gap
        self.norm = nn.LayerNorm(width)
        self.mix = nn.Linear(3 * width, width)

    def forward(self, items: Tensor, exists: Tensor) -> Tensor:
        normed = torch.where(exists[..., None], self.norm(items), 0.0)
        count = items.shape[1]
        margin = normed.new_zeros(normed.shape[0], self._gap, normed.shape[2])
        wide = torch.cat([margin, normed, margin], 1)
        before = wide.narrow(1, 0, count)
        after = wide.narrow(1, 2 * self._gap, count)
        mixed: Tensor = items + self.mix(torch.cat([before, normed, after], -1)).relu()
        return mixed


def pooled(items: Tensor, exists: Tensor) -> Tensor:
    """Returns the mean and the maximum of the items that exist, and the log of their number: [rows, 2 * width + 1]."""
    is_item = exists[..., None]
    count = is_item.float().sum(1)
    mean = torch.where(is_item, items, 0.0).sum(1) / count.clamp(min=1)
    largest = torch.where(count > 0, torch.where(is_item, items, ILLEGAL).amax(1), 0.0)
    return torch.cat([mean, largest, count.log1p()], -1)
