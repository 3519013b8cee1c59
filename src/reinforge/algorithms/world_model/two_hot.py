"""Predicts a number of any size as a distribution over bins that lie ever further apart."""

import torch
from torch import Tensor, nn

from reinforge.policy.networks.world_layers import Widths, predictor, symlog

_BINS_OF_A_SIGN = 127
_LARGEST_SYMLOG = 20
_STEP = _LARGEST_SYMLOG / _BINS_OF_A_SIGN
BINS = 2 * _BINS_OF_A_SIGN + 1


class TwoHot(nn.Module):
    """A head on the model's state. Its logits are those of 0, of the positive bins, and of their mirror images."""

    magnitudes: Tensor

    def __init__(self, widths: Widths, layers: int) -> None:
        super().__init__()
        self.logits = predictor(widths, layers, BINS, scale=0)
        magnitudes = (torch.arange(_BINS_OF_A_SIGN + 1, dtype=torch.float64) * _STEP).expm1()
        self.register_buffer("magnitudes", magnitudes.float(), persistent=False)

    def forward(self, states: Tensor) -> Tensor:
        """Returns the log-probabilities [..., bins]."""
        log_probs: Tensor = self.logits(states).log_softmax(-1)
        return log_probs

    def mean(self, log_probs: Tensor) -> Tensor:
        # Mirrored bins cancel first. Otherwise rounding at 5e8 would swamp a mean near 0.
        positive, negative = log_probs[..., 1:].exp().chunk(2, -1)
        return ((positive - negative) * self.magnitudes[1:]).sum(-1)

    def loss(self, log_probs: Tensor, target: Tensor) -> Tensor:
        """Returns the cross-entropy to the two bins around each target, with the weights whose mean is the target."""
        size = target.detach().abs()[..., None]
        inner = (symlog(size) / _STEP).long().clamp(0, _BINS_OF_A_SIGN - 1)
        low, high = (self.magnitudes.index_select(0, own.flatten()).view_as(size) for own in (inner, inner + 1))
        outward = ((size - low) / (high - low)).clamp(0, 1)
        shift = (target[..., None] < 0) * _BINS_OF_A_SIGN
        bins = torch.cat([torch.where(inner > 0, inner + shift, 0), inner + 1 + shift], -1)
        return -(torch.cat([1 - outward, outward], -1) * log_probs.gather(-1, bins)).sum(-1)
