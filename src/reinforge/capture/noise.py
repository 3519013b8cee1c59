"""Random numbers that are the same in every engine."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class Noise(nn.Module):
    state: Tensor

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.register_buffer("state", torch.tensor([seed, 0]))

    def _generator(self) -> torch.Generator:
        self.state[1] += 1
        return torch.Generator().manual_seed(hash(tuple(self.state.tolist())) % 2**32)

    def uniform(self, shape: Sequence[int]) -> Tensor:
        return torch.rand(tuple(shape), generator=self._generator()).clamp(min=2**-24).to(self.state.device)

    def normal(self, shape: Sequence[int]) -> Tensor:
        return torch.randn(tuple(shape), generator=self._generator()).to(self.state.device)
