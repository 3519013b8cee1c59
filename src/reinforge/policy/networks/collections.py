"""Encoders for the collections in an observation: sets, graphs, text, and the alternatives of a OneOf."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from reinforge.capture.named import Tensors
from reinforge.policy.networks.floats import AsFloats
from reinforge.policy.networks.item_layers import Attention, Convolution, MessagePassing, pooled, two_layers
from reinforge.policy.networks.spec import Network
from reinforge.spaces.leaves import Collection, Items, Space


class Encoded(NamedTuple):
    """The features of each item of a set, or each node of a graph."""

    items: Tensor
    exists: Tensor


def _from_inside(inputs: Mapping[str, Items], collection: Collection) -> dict[str, Space]:
    """Returns the spaces of what one item of the collection holds."""
    inside: dict[str, Space] = {}
    for name, space in inputs.items():
        if space.within[0] != collection or name in (collection.exists, collection.links):
            continue
        if space.within[1:]:
            inside[name] = Items(space.item, space.within[1:], space.dtype)
        else:
            inside[name] = space.item
    return inside


class _Features(nn.Module):
    """Turns all that each item holds into one vector."""

    def __init__(self, inputs: Mapping[str, Space], network: Network) -> None:
        super().__init__()
        self._names = list(inputs)
        plain = {name: space for name, space in inputs.items() if not isinstance(space, Items)}
        self._plain = list(plain)
        self.as_floats = nn.ModuleList(map(AsFloats, plain.values()))
        self.inner = CollectionEncoders(inputs, network)
        self.size: int = sum(part.size for part in (*self.as_floats, self.inner))

    def forward(self, inputs: Tensors, exists: Tensor) -> Tensor:
        """Returns [*exists.shape, size]. `exists` has the leading axes of the inputs, and the padding becomes 0."""
        rows = {name: inputs[name].flatten(0, exists.ndim - 1) for name in self._names}
        floats = [
            convert(rows[name]).reshape(-1, convert.size)
            for name, convert in zip(self._plain, self.as_floats, strict=True)
        ]
        features = torch.cat([*floats, *self.inner(rows)[0]], -1)
        return torch.where(exists[..., None], features.reshape(*exists.shape, self.size), 0.0)


class SetEncoder(nn.Module):
    """Relates the items of a set by attention. Inputs [rows, items, ...] give [rows, size] and each item's features."""

    def __init__(self, inputs: Mapping[str, Items], collection: Collection, network: Network) -> None:
        super().__init__()
        self._exists = collection.exists
        self._any_leaf = next(iter(inputs))
        width = network.item_size
        self.features = _Features(_from_inside(inputs, collection), network)
        self.embed = two_layers(self.features.size, width, width)
        self.norm = nn.LayerNorm(width)
        self.layers = nn.ModuleList(Attention(width) for _ in range(network.item_layers))
        self.size = 2 * width + 1
        self.description = "attention"

    def forward(self, inputs: Tensors) -> tuple[Tensor, Encoded]:
        leaf = inputs[self._any_leaf]
        if self._exists:
            exists = inputs[self._exists].bool()
        else:
            exists = leaf.new_ones(leaf.shape[:2], dtype=torch.bool)
        items = self.embed(self.features(inputs, exists))
        for layer in self.layers:
            items = layer(items, exists[:, None])
        items = self.norm(items)
        return pooled(items, exists), Encoded(items, exists)


class GraphEncoder(nn.Module):
    """Passes messages along a graph's edges. It gives a summary [rows, size] and each node's features."""

    def __init__(self, inputs: Mapping[str, Items], nodes: Collection, network: Network) -> None:
        super().__init__()
        edges = inputs[nodes.links].within[0]
        width = network.item_size
        self._is_node = str(nodes.exists)
        self._is_edge = str(edges.exists)
        self._links = nodes.links
        self.nodes = _Features(_from_inside(inputs, nodes), network)
        self.edges = _Features(_from_inside(inputs, edges), network)
        self.embed = two_layers(self.nodes.size, width, width)
        self.norm = nn.LayerNorm(width)
        self.layers = nn.ModuleList(MessagePassing(width, self.edges.size) for _ in range(network.item_layers))
        self.size = 2 * width + 1
        self.description = "message passing"

    def forward(self, inputs: Tensors) -> tuple[Tensor, Encoded]:
        is_node = inputs[self._is_node]
        is_edge = inputs[self._is_edge]
        nodes = self.embed(self.nodes(inputs, is_node))
        if self.edges.size:
            edges = [self.edges(inputs, is_edge)]
        else:
            edges = []
        for layer in self.layers:
            nodes = layer(nodes, edges, inputs[self._links], is_edge)
        nodes = self.norm(nodes)
        return pooled(nodes, is_node), Encoded(nodes, is_node)


class TextEncoder(nn.Module):
    """Reads UTF-8 bytes, so it needs no vocabulary. Each byte knows its place, and its neighbours."""

    def __init__(self, inputs: Mapping[str, Items], collection: Collection, network: Network) -> None:
        super().__init__()
        (self._bytes,) = inputs
        width = network.item_size
        self.embed = nn.Embedding(256, width)
        self.place = nn.Linear(2, width)
        self.norm = nn.LayerNorm(width)
        self.layers = nn.ModuleList(Convolution(width, 3 ** (index % 4)) for index in range(network.item_layers))
        self.size = 2 * width + 1
        self.description = "convolutions"

    def forward(self, inputs: Tensors) -> tuple[Tensor, None]:
        text = inputs[self._bytes].long()
        exists = text != 0
        place = torch.arange(text.shape[1], device=text.device).float()
        fraction = place / exists.float().sum(1, keepdim=True).clamp(min=1)
        places = torch.stack([4 * fraction - 2, place.log1p().expand_as(fraction) - 2], -1)
        items = self.embed(text) + self.place(places)
        for layer in self.layers:
            items = layer(items, exists)
        return pooled(self.norm(items), exists), None


class OptionEncoder(nn.Module):
    """Gives an alternative's values, which are 0 unless it is the chosen one, and whether it is."""

    def __init__(self, inputs: Mapping[str, Items], collection: Collection, network: Network) -> None:
        super().__init__()
        self._exists = str(collection.exists)
        self.features = _Features(_from_inside(inputs, collection), network)
        self.size = self.features.size + 1
        self.description = "flat, and 0 unless chosen"

    def forward(self, inputs: Tensors) -> tuple[Tensor, None]:
        exists = inputs[self._exists]
        return torch.cat([self.features(inputs, exists), exists[:, None].float()], -1), None


_ENCODERS = {"set": SetEncoder, "nodes": GraphEncoder, "text": TextEncoder, "option": OptionEncoder}


class CollectionEncoders(nn.Module):
    """Has an encoder for each outermost collection among the inputs."""

    def __init__(self, inputs: Mapping[str, Space], network: Network) -> None:
        super().__init__()
        items = {name: space for name, space in inputs.items() if isinstance(space, Items)}
        self.by_name: dict[str, nn.Module] = {}
        for collection in dict.fromkeys(space.within[0] for space in items.values()):
            # The encoder of a graph's nodes reads its edges too.
            if collection.kind != "edges":
                own = {name: space for name, space in items.items() if space.within[0].name == collection.name}
                self.by_name[collection.name] = _ENCODERS[collection.kind](own, collection, network)
        self.encoders = nn.ModuleList(self.by_name.values())
        self.size: int = sum(encoder.size for encoder in self.by_name.values())  # type: ignore[misc]

    def forward(self, inputs: Tensors) -> tuple[list[Tensor], dict[str, Encoded]]:
        """Returns one vector for each collection, and the features of the items that can be pointed at."""
        summaries = []
        items = {}
        for name, encode in self.by_name.items():
            summary, encoded = encode(inputs)
            summaries.append(summary)
            if encoded:
                items[name] = encoded
        return summaries, items
