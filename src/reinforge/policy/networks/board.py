"""A residual network for boards, as AlphaZero has it."""

import math
from typing import Annotated, Any, NamedTuple

import torch
from gymnasium import spaces
from pydantic import Field
from torch import Tensor, nn

from reinforge.core.errors import SettingsError
from reinforge.core.registry import register
from reinforge.core.settings import Count
from reinforge.spaces.leaves import Leaf, Space, is_image, leaves
from reinforge.spaces.values import pick

_OUTPUT_CHANNELS = 8
_DENSE_WIDTH = 128
_MOST_CHANNELS = 1024
_MOST_BLOCKS = 100


class Layout(NamedTuple):
    """Where an observation has its board, and in which order."""

    leaf: Leaf
    shape: tuple[int, ...]
    """Its planes, rows and columns, in the order in which they are stored."""
    planes_last: bool

    @property
    def sides(self) -> tuple[int, ...]:
        return self.shape[:2] if self.planes_last else self.shape[1:]


def _has_planes_last(shape: tuple[int, ...]) -> bool:
    """Two equal axes are taken for the sides, and otherwise the shorter of the outer ones for the planes."""
    if shape[1] == shape[2]:
        return False
    return shape[0] == shape[1] or shape[2] < shape[0]


def board_in(found: list[Leaf], shape: tuple[int, ...] | None = None, planes_last: bool | None = None) -> Layout | None:
    """Returns the largest array with two or three axes among the leaves, or the one that has the size of `shape`."""
    layouts = []
    for leaf in found:
        own = shape or leaf.shape
        is_array = isinstance(leaf.space, spaces.Box | spaces.MultiBinary) and not leaf.whole
        if is_array and not is_image(leaf.space) and len(own) in (2, 3) and math.prod(own) == math.prod(leaf.shape):
            if len(own) == 2:
                layouts.append(Layout(leaf, (1, *own), False))
            else:
                layouts.append(Layout(leaf, own, _has_planes_last(own) if planes_last is None else planes_last))
    return max(layouts, key=lambda layout: math.prod(layout.shape), default=None)


class _Block(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(channels, channels, 3, padding=1)
        self.second = nn.Conv2d(channels, channels, 3, padding=1)
        # A block that starts as the identity trains without batch normalisation (Zhang et al. 2019).
        nn.init.kaiming_normal_(self.first.weight)
        nn.init.zeros_(self.second.weight)

    def forward(self, planes: Tensor) -> Tensor:
        change: Tensor = self.second(self.first(planes).relu())
        return (planes + change).relu()


@register("encoder", "board")
class Board(nn.Module):
    """Residual blocks of convolutions on the observation's board. Its other parts are given to every cell."""

    def __init__(
        self,
        observation_space: Space,
        channels: Annotated[Count, Field(le=_MOST_CHANNELS)] = 32,
        blocks: Annotated[Count, Field(le=_MOST_BLOCKS)] = 3,
        shape: tuple[Count, ...] | None = None,
        planes_last: bool | None = None,
    ) -> None:
        super().__init__()
        found = leaves(observation_space, "observation")
        layout = board_in(found, shape, planes_last)
        if layout is None:
            raise SettingsError(
                f"network.encoder: `board` needs an array with two or three axes, but {observation_space} has none. "
                "For a flat one, give its `shape`."
            )
        self.layout = layout
        self._other_paths = [leaf.path for leaf in found if leaf is not layout.leaf]
        other_size = sum(spaces.flatdim(leaf.space) for leaf in found if leaf is not layout.leaf)
        cells = math.prod(layout.sides)
        self.first = nn.Conv2d(math.prod(layout.shape) // cells, channels, 3, padding=1)
        self.others = nn.Linear(other_size, channels) if other_size else None
        self.blocks = nn.Sequential(*(_Block(channels) for _ in range(blocks)))
        self.last = nn.Conv2d(channels, _OUTPUT_CHANNELS, 1)
        self.dense = nn.Linear(cells * _OUTPUT_CHANNELS, _DENSE_WIDTH)
        for layer in (self.first, self.last, self.dense):
            nn.init.kaiming_normal_(layer.weight)

    def forward(self, observation: Any) -> Tensor:
        """Returns a few features of each cell, and some of the whole board."""
        board = pick(observation, self.layout.leaf.path).reshape(-1, *self.layout.shape)
        if not self.layout.planes_last:
            # Convolutions are fastest with the planes last in memory.
            board = board.permute(0, 2, 3, 1).contiguous()
        planes = self.first(board.permute(0, 3, 1, 2))
        if self.others is not None:
            others = torch.cat([pick(observation, path).flatten(1) for path in self._other_paths], 1)
            planes = planes + self.others(others)[:, :, None, None]
        # The first updates can push all of these few channels below 0, where a ReLU would stop all learning.
        narrowed = nn.functional.leaky_relu(self.last(self.blocks(planes.relu())))
        of_cells = narrowed.permute(0, 2, 3, 1).flatten(1)
        return torch.cat([of_cells, self.dense(of_cells).relu()], 1)
