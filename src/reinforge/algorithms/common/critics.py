"""Target networks, and the losses that train critics."""

import copy
from typing import Generic, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

Network = TypeVar("Network", bound=nn.Module)


class Target(nn.Module, Generic[Network]):
    """A target network. At every `every`-th call of `follow`, it moves the fraction `tau` toward the online network."""

    calls: Tensor

    def __init__(self, online: Network, tau: float, every: int) -> None:
        super().__init__()
        self.network: Network = copy.deepcopy(online).requires_grad_(False).eval()
        # The tuple keeps the online network from being registered as a submodule, and so from being saved twice.
        self._online = (online,)
        self._tau = tau
        self._every = every
        self.register_buffer("calls", torch.tensor(0))

    def train(self, mode: bool = True) -> Self:
        """Does nothing, so that the target network stays in evaluation mode."""
        return self

    def follow(self) -> None:
        self.calls += 1
        due = self.calls >= self._every
        self.calls *= ~due
        fraction: Tensor | float = self._tau if self._every == 1 else due.float() * self._tau
        own_state = self.network.state_dict(keep_vars=True)
        online_state = self._online[0].state_dict(keep_vars=True)
        for own, online in zip(own_state.values(), online_state.values(), strict=True):
            if isinstance(own, Tensor) and own.is_floating_point():
                own.lerp_(online, fraction)
            elif isinstance(own, Tensor):
                # A mask or a count cannot be blended.
                own.copy_(torch.where(due, online, own))


def huber(error: Tensor) -> Tensor:
    """Returns the Huber loss of each error: half its square up to a size of 1, and linear beyond."""
    return functional.smooth_l1_loss(error, torch.zeros_like(error), reduction="none")


def quantile_loss(quantiles: Tensor, targets: Tensor) -> Tensor:
    """Returns the quantile Huber loss [...] (Dabney et al. 2018, eq. 10).

    It is the mean over all pairs of `quantiles` [..., n] and `targets` [..., m].
    """
    count = quantiles.shape[-1]
    level = (torch.arange(count, device=quantiles.device)[:, None] + 0.5) / count
    error = targets[..., None, :] - quantiles[..., None]
    return (torch.where(error < 0, 1 - level, level) * huber(error)).mean((-2, -1))
