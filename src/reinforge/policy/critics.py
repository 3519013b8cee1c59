"""The networks that give an action's value in an actor-critic algorithm."""

from contextlib import AbstractContextManager
from functools import partial

import torch
from torch import Tensor, nn

from reinforge.capture.named import Tensors
from reinforge.policy.network import PolicyNetwork
from reinforge.policy.networks.distributions import Choice
from reinforge.policy.networks.hidden import hidden_layers
from reinforge.policy.networks.layers import linear
from reinforge.policy.networks.modes import evaluating, in_precision


class Critics(nn.Module):
    """An ensemble of Q-networks on one shared body. Its values have the shape [critics, length, batch, outputs].

    A continuous action is an input. Each discrete action has an output of its own, and an action with several elements
    is worth the sum of their values.
    """

    support: Tensor | None
    """If the outputs are the logits of a distribution, these are the values that they stand for."""

    def __init__(
        self, policy: PolicyNetwork, count: int, outputs: int = 1, of_action: bool = True, trust_code: bool = True
    ) -> None:
        super().__init__()
        network = policy.spec.network.for_critic()
        by_leaf = policy.head.by_leaf
        # With memory, the action is joined to the memory's output. Without, it is joined before all hidden layers.
        self.body = policy.new_critic_body(trust_code, hidden=network.memory is not None)
        # The tuple keeps the policy's head from being registered, trained and saved as a part of the critics.
        self._head = (policy.head,)
        self._choices: dict[str, Choice] = {}
        if of_action:
            self._choices = {name: marginal for name, marginal in by_leaf.items() if isinstance(marginal, Choice)}
        self._takes_action = of_action and not self._choices
        inputs = self.body.size
        if self._takes_action:
            inputs += policy.head.encoded_size
        if self._choices:
            outputs = policy.head.encoded_size
        if not network.hidden:
            network = network.model_copy(update={"hidden": (256,) if network.body.name == "mlp" else ()})
        self.register_buffer("support", None)
        self.networks = nn.ModuleList()
        for _ in range(count):
            layers, size = hidden_layers(network, inputs, trust_code)
            self.networks.append(nn.Sequential(*layers, linear(size, outputs, network, gain=1.0)))

    def outputs(self, inputs: Tensor, count: int | None = None) -> Tensor:
        """Runs the first `count` networks, or all, on inputs [..., size]. The result is [critics, ..., outputs]."""
        results = []
        for network in self.networks[:count]:
            assert isinstance(network, nn.Sequential)
            hidden = in_precision(partial(network[:-1], inputs), inputs.device)
            results.append(network[-1](hidden))
        return torch.stack(results)

    def forward(self, features: Tensor, action: Tensors, count: int | None = None) -> Tensor:
        """Returns the action's values [critics, length, batch, outputs], given the body's features."""
        encoded = self._head[0].encode(action)
        if self._takes_action:
            return self.outputs(torch.cat([features, encoded], -1), count)
        return (self.outputs(features, count) * encoded).sum(-1, keepdim=True)

    def mean_of(self, outputs: Tensor) -> Tensor:
        """Returns the expected value that the last axis describes, be it a value, quantiles or logits."""
        if self.support is None:
            return outputs.mean(-1)
        return (outputs.softmax(-1) * self.support).sum(-1)

    def judging(self) -> AbstractContextManager[None]:
        """Returns a context in which batch normalisation uses its running statistics, for the actor's own actions.

        The statistics of their own batch would hide whatever all those actions have in common.
        """
        return evaluating(self.networks)

    def of_each_choice(self, features: Tensor) -> Tensors:
        """Returns the values of all choices of each discrete leaf, as [critics, length, batch, elements, choices]."""
        shapes = {name: (choice.elements, choice.values) for name, choice in self._choices.items()}
        parts = self.outputs(features).split([rows * columns for rows, columns in shapes.values()], -1)  # type: ignore[no-untyped-call]
        return {
            name: torch.unflatten(part, -1, shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)
        }
