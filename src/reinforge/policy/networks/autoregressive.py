"""A head that chooses each part of an action knowing the earlier ones."""

import math
from collections.abc import Callable

import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.nn import functional

from reinforge.capture.named import Tensors
from reinforge.core.errors import SettingsError
from reinforge.policy.networks.distributions import ILLEGAL, Categorical, Choice, Distribution
from reinforge.policy.networks.head import Head
from reinforge.policy.networks.joint import ActionDistribution, Choose, InTurn
from reinforge.policy.networks.layers import activation, linear
from reinforge.policy.networks.pointers import Candidates, Pointer, unpacked
from reinforge.policy.networks.spec import PolicySpec

_NARROWEST = 64


class _Step(nn.Module):
    """Chooses one part: a discrete element, or a whole continuous leaf. `mask_shape` is empty for the latter."""

    def __init__(
        self, spec: PolicySpec, leaf: str, own: Distribution, element: int, mask_shape: tuple[int, ...], width: int
    ) -> None:
        super().__init__()
        self.leaf = leaf
        self.element = element
        self.mask_shape = mask_shape
        # The tuple keeps a leaf's distribution from being registered twice.
        self._distribution = (own,)
        self.pointer: Pointer | None = None
        self.output: nn.Linear | None = None
        if leaf in spec.pointers:
            self.pointer = Pointer(spec, leaf, own.size, width, 1)
        else:
            self.output = linear(width, own.size, spec.network, gain=0.01)
        self.encoded_size = own.encode(own.mode(own.prepare(torch.zeros(1, own.size), None))).shape[-1]

    @property
    def distribution(self) -> Distribution:
        return self._distribution[0]

    def forward(self, context: Tensor, candidates: Candidates | None, mask: Tensor | None) -> Tensor:
        if self.pointer is not None and candidates is not None:
            scores = self.pointer(context, candidates)[..., 0, :]
            return self.distribution.prepare(scores, self.pointer.legal(candidates, mask))
        assert self.output is not None
        return self.distribution.prepare(self.output(context), mask)

    def encode(self, value: Tensor, candidates: Candidates | None) -> Tensor:
        if self.pointer is not None and candidates is not None:
            return self.pointer.picked(candidates, value)
        return self.distribution.encode(value)


class AutoregressiveHead(Head):
    """Adds an embedding of each part that has been chosen to the context from which the later ones are."""

    def __init__(self, spec: PolicySpec, features: int, trust_code: bool) -> None:
        super().__init__(spec, trust_code)
        network = spec.network
        width = max(features, _NARROWEST)
        self._steps = list[_Step]()
        self._features = features
        for name, marginal in self.by_leaf.items():
            shapes = self.mask_shapes[name]
            if not shapes:
                self._steps.append(_Step(spec, name, marginal, 0, (), width))
            elif not isinstance(marginal, Categorical):
                raise SettingsError(f"network.autoregressive: {name} needs a categorical distribution")
            for element, shape in enumerate(shapes):
                self._steps.append(_Step(spec, name, Categorical(spaces.Discrete(shape[-1])), element, shape, width))
        self.steps = nn.ModuleList(self._steps)
        self._pointers = {step.leaf: step.pointer for step in self._steps if step.pointer}
        self.elements = nn.ModuleList(step.distribution for step in self._steps if step.mask_shape)
        self.context = linear(features, width, network, gain=1.0)
        self.activation = activation(network)
        self.embeddings = nn.ModuleList()
        for step in self._steps[:-1]:
            inputs = network.item_size if step.pointer else step.encoded_size
            self.embeddings.append(linear(inputs, width, network))

    def forward(self, features: Tensor, mask: Tensor | None) -> "Autoregressive":
        return Autoregressive(self, features, mask)

    def run(
        self, features: Tensor, mask: Tensor | None, choose: Callable[[_Step, Tensor], Tensor]
    ) -> tuple[Tensors, ActionDistribution]:
        """Returns the action that `choose` makes, and the distribution of each part given the earlier ones."""
        candidates = None
        start = 0
        if self._pointers:
            features, candidates = unpacked(features, self._features, self._item_size)
        context = self.context(features)
        # This is the index of the discrete choices so far among all their combinations.
        combination = torch.zeros_like(features[..., :1], dtype=torch.int64)
        values: dict[str, list[Tensor]] = {name: [] for name in self.by_leaf}
        parameters: dict[str, list[Tensor]] = {name: [] for name in self.by_leaf}
        for step, embed in zip(self._steps, [*self.embeddings, None], strict=True):
            own_mask = None
            shape = step.mask_shape
            if mask is not None and shape:
                end = start + math.prod(shape)
                own_mask = mask[..., start:end]
                start = end
                if len(shape) > 1:
                    own_mask = own_mask.gather(
                        -1, combination * shape[-1] + torch.arange(shape[-1], device=mask.device)
                    )
            own = step(self.activation(context), candidates, own_mask)
            value = choose(step, own)
            values[step.leaf].append(value)
            parameters[step.leaf].append(own)
            if shape:
                combination = combination * shape[-1] + value
            if embed is not None:
                context = context + embed(step.encode(value, candidates))
        parts = {name: (marginal, _joined(marginal, parameters[name])) for name, marginal in self.by_leaf.items()}
        return {name: torch.cat(chosen, -1) for name, chosen in values.items()}, ActionDistribution(parts)


def _joined(marginal: Distribution, parameters: list[Tensor]) -> Tensor:
    if len(parameters) == 1:
        return parameters[0]
    assert isinstance(marginal, Choice)
    return torch.cat(
        [functional.pad(scores, (0, marginal.values - scores.shape[-1]), value=ILLEGAL) for scores in parameters], -2
    )


class Autoregressive(InTurn):
    """The distribution of an `AutoregressiveHead`. Each use runs the head through the parts in order."""

    def __init__(self, head: AutoregressiveHead, features: Tensor, mask: Tensor | None) -> None:
        super().__init__(head.by_leaf)
        self._head = head
        self._features = features
        self._mask = mask

    def _in_turn(self, choose: Choose) -> Tensors:
        def chosen(step: _Step, parameters: Tensor) -> Tensor:
            return choose(ActionDistribution({step.leaf: (step.distribution, parameters)}))[step.leaf]

        self._latest = self._head.run(self._features, self._mask, chosen)
        return self._latest[0]

    def _given(self, action: Tensors) -> ActionDistribution:
        def taken(step: _Step, parameters: Tensor) -> Tensor:
            if step.mask_shape:
                return action[step.leaf].narrow(-1, step.element, 1)
            return action[step.leaf]

        return self._head.run(self._features, self._mask, taken)[1]
