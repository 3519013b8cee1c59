"""Target networks, critics of actions, and the losses that train them."""

import copy
from functools import partial
from typing import Generic, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from reinforge.capture.named import Tensors
from reinforge.policy import Policy
from reinforge.policy.networks.distributions import Choice
from reinforge.policy.networks.layers import linear, mlp
from reinforge.policy.networks.modes import in_precision

Network = TypeVar("Network", bound=nn.Module)


class Target(nn.Module, Generic[Network]):
    """A target network. At every `every`-th call of `follow`, it moves the fraction `tau` toward the online network."""

    calls: Tensor

    def __init__(self, online: Network, tau: float, every: int) -> None:
        super().__init__()
        self.network: Network = copy.deepcopy(online).requires_grad_(False).eval()
        # The tuple keeps the online network from being registered as a submodule, and so from being saved twice.
        self._online, self._tau, self._every = (online,), tau, every
        self.register_buffer("calls", torch.tensor(0))

    def train(self, mode: bool = True) -> Self:
        return self

    def follow(self) -> None:
        self.calls += 1
        due = self.calls >= self._every
        self.calls *= ~due
        fraction: Tensor | float = self._tau if self._every == 1 else due.float() * self._tau
        pairs = zip(*(it.state_dict(keep_vars=True).values() for it in (self.network, *self._online)), strict=True)
        for own, online in pairs:
            if isinstance(own, Tensor) and own.is_floating_point():
                own.lerp_(online, fraction)
            elif isinstance(own, Tensor):
                # A mask or a count cannot be blended.
                own.copy_(torch.where(due, online, own))


class Critics(nn.Module):
    """An ensemble of Q-networks on one shared body. Its values have the shape [critics, length, batch, outputs].

    A continuous action is an input. Each discrete action has an output of its own, and an action with several elements
    is worth the sum of their values.
    """

    def __init__(self, policy: Policy, count: int, outputs: int = 1, of_action: bool = True) -> None:
        super().__init__()
        network, by_leaf = policy.spec.network, policy.head.by_leaf
        # With memory, the action is joined to the memory's output. Without, it is joined before all hidden layers.
        self.body = policy.new_critic_body(hidden=network.memory is not None)
        # The tuple keeps the policy's head from being registered, trained and saved as a part of the critics.
        self._head = (policy.head,)
        self._choices = {name: it for name, it in by_leaf.items() if isinstance(it, Choice) and of_action}
        self._takes_action = of_action and not self._choices
        inputs = self.body.size + policy.head.encoded_size * self._takes_action
        widths = [inputs, *(network.hidden or (256,))]
        outputs = policy.head.encoded_size if self._choices else outputs
        self.networks = nn.ModuleList(
            nn.Sequential(*mlp(widths, network), linear(widths[-1], outputs, network, gain=1.0)) for _ in range(count)
        )

    def outputs(self, inputs: Tensor, count: int | None = None) -> Tensor:
        networks = [it for it in self.networks[:count] if isinstance(it, nn.Sequential)]
        return torch.stack([it[-1](in_precision(partial(it[:-1], inputs), inputs.device)) for it in networks])

    def forward(self, features: Tensor, action: Tensors, count: int | None = None) -> Tensor:
        encoded = self._head[0].encode(action)
        if self._takes_action:
            return self.outputs(torch.cat([features, encoded], -1), count)
        return (self.outputs(features, count) * encoded).sum(-1, keepdim=True)

    def of_each_choice(self, features: Tensor) -> Tensors:
        """Returns the values of all choices of each discrete leaf, as [critics, length, batch, elements, choices]."""
        shapes = {name: (it.elements, it.values) for name, it in self._choices.items()}
        parts = self.outputs(features).split([rows * columns for rows, columns in shapes.values()], -1)  # type: ignore[no-untyped-call]
        return {
            name: torch.unflatten(part, -1, shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)
        }


def huber(error: Tensor) -> Tensor:
    return functional.smooth_l1_loss(error, torch.zeros_like(error), reduction="none")


def quantile_loss(quantiles: Tensor, targets: Tensor) -> Tensor:
    """The quantile Huber loss (Dabney et al. 2018, eq. 10), as a mean over all pairs on the last axes."""
    count = quantiles.shape[-1]
    level = (torch.arange(count, device=quantiles.device)[:, None] + 0.5) / count
    error = targets[..., None, :] - quantiles[..., None]
    return (torch.where(error < 0, 1 - level, level) * huber(error)).mean((-2, -1))
