"""The head turns a body's features into a distribution over actions."""

import math
from itertools import islice

import torch
from torch import Tensor, nn

from reinforge.capture import Noise
from reinforge.capture.named import Tensors
from reinforge.core.errors import SettingsError
from reinforge.policy.networks.distributions import Categorical, Distribution
from reinforge.policy.networks.joint import ActionDistribution, JointDistribution
from reinforge.policy.networks.layers import linear
from reinforge.policy.networks.modes import evaluating, on_trial
from reinforge.policy.networks.pointers import Pointer, unpacked
from reinforge.policy.networks.q_values import DuelingStreams, QValues
from reinforge.policy.networks.spec import PolicySpec
from reinforge.policy.networks.world_layers import Widths, predictor
from reinforge.spaces.mask_forms import element_counts


class Head(nn.Module):
    """Knows how each leaf of the action is represented. A subclass adds the layers, and `forward(features, mask)`."""

    def __init__(self, spec: PolicySpec, trust_code: bool) -> None:
        super().__init__()
        leaves = spec.agent.action_leaves
        shapes = iter(spec.agent.mask_shapes)
        self.by_leaf: dict[str, Distribution] = {}
        for leaf in leaves:
            part = spec.distributions[leaf.name]
            marginal = part.build(leaf.space, trust_code=trust_code)
            self.by_leaf[leaf.name] = marginal
            if not isinstance(marginal, Distribution):
                raise SettingsError(f"network.distribution: {part.name} should be a subclass of reinforge.Distribution")
            if leaf.name in spec.pointers and not isinstance(marginal, Categorical | QValues):
                raise SettingsError(f"network.pointers: {leaf.name} cannot have the distribution {part.name}")
        self.distributions = nn.ModuleList(self.by_leaf.values())
        self.mask_shapes = {leaf.name: list(islice(shapes, len(element_counts(leaf.space)))) for leaf in leaves}
        self._mask_sizes = [sum(map(math.prod, own)) for own in self.mask_shapes.values()]
        with torch.no_grad(), evaluating(self):
            self.example = {
                key: marginal.mode(marginal.prepare(torch.zeros(1, marginal.size), None))
                for key, marginal in self.by_leaf.items()
            }
            """An action of one row, which shows each leaf's shape and dtype."""
        self.encoded_size = self.encode(self.example).shape[-1]
        self._pointers: dict[str, Pointer] = {}
        self._item_size = spec.network.item_size
        self.described_size = self.encoded_size + sum(
            self._item_size - self.by_leaf[name].size for name in spec.pointers
        )

    def masks(self, mask: Tensor | None) -> dict[str, Tensor | None]:
        """Splits a flat mask [..., mask_size] by leaf. A continuous leaf gets None, as all do if there is no mask."""
        masks: dict[str, Tensor | None] = dict.fromkeys(self.by_leaf)
        if mask is not None:
            parts = mask.split(self._mask_sizes, -1)  # type: ignore[no-untyped-call]
            for name, part, slots in zip(self.by_leaf, parts, self._mask_sizes, strict=True):
                if slots:
                    masks[name] = part
        return masks

    def to_env(self, action: Tensors) -> Tensors:
        """Converts each leaf of an action [..., elements] into the units and shape of its space."""
        return {name: marginal.to_env(action[name]) for name, marginal in self.by_leaf.items()}

    def encode(self, action: Tensors) -> Tensor:
        """Returns the action as one vector, for use as an input to a network."""
        return torch.cat([marginal.encode(action[name]) for name, marginal in self.by_leaf.items()], -1)

    def describe(self, action: Tensors, features: Tensor, size: int) -> Tensor:
        """Works like `encode`, but gives the features of a pointer's item. They follow the body's own `size`."""
        parts = []
        for name, marginal in self.by_leaf.items():
            if name in self._pointers:
                _, candidates = unpacked(features, size, self._item_size)
                parts.append(self._pointers[name].picked(candidates, action[name]))
            else:
                parts.append(marginal.encode(action[name]))
        return torch.cat(parts, -1)


class IndependentHead(Head):
    """One linear layer gives the parameters of each leaf's distribution, apart from the scores that pointers give."""

    def __init__(self, spec: PolicySpec, features: int, trust_code: bool, stream_width: int = 0) -> None:
        super().__init__(spec, trust_code)
        self._features = features
        self._sizes = {name: marginal.size for name, marginal in self.by_leaf.items()}
        for name in spec.pointers:
            marginal = self.by_leaf[name]
            assert isinstance(marginal, Categorical | QValues)
            self._pointers[name] = Pointer(spec, name, marginal.values, features, marginal.outputs_per_choice)
            # What remains for the linear layer is a dueling network's state value.
            self._sizes[name] -= marginal.values * marginal.outputs_per_choice
        self.pointers = nn.ModuleList(self._pointers.values())
        self._sizes = {name: size for name, size in self._sizes.items() if size}
        if stream_width:
            self.output: nn.Module = DuelingStreams(list(self.by_leaf.values()), features, stream_width, spec)
        elif spec.world_model:
            self.output = predictor(Widths.of(spec.world_model), 3, sum(self._sizes.values()), scale=0.01)
        elif self._sizes:
            self.output = linear(features, sum(self._sizes.values()), spec.network, gain=0.01, noisy=spec.noisy)

    def _linear_outputs(self, features: Tensor) -> Tensors:
        if len(self._sizes) < 2:
            return {name: self.output(features) for name in self._sizes}
        return dict(zip(self._sizes, self.output(features).split(list(self._sizes.values()), -1), strict=True))

    def outputs(self, features: Tensor) -> Tensors:
        """Returns the values from which each leaf's distribution is made."""
        if not self._pointers:
            return self._linear_outputs(features)
        features, candidates = unpacked(features, self._features, self._item_size)
        outputs = self._linear_outputs(features)
        for name, pointer in self._pointers.items():
            scores = pointer(features, candidates)
            if name in outputs:
                scores = torch.cat([outputs[name][..., None], pointer.centred(scores, candidates)], -1)
            outputs[name] = scores.flatten(-2)
        return outputs

    def forward(self, features: Tensor, mask: Tensor | None) -> ActionDistribution:
        outputs = self.outputs(features)
        masks = self.masks(mask)
        for name, pointer in self._pointers.items():
            masks[name] = pointer.legal(unpacked(features, self._features, self._item_size)[1], masks[name])
        return ActionDistribution(
            {name: (marginal, marginal.prepare(outputs[name], masks[name])) for name, marginal in self.by_leaf.items()}
        )


class CustomHead(Head):
    """Runs the module that `network.head` names."""

    def __init__(self, spec: PolicySpec, features: int, trust_code: bool) -> None:
        super().__init__(spec, trust_code)
        assert spec.network.head is not None
        name = spec.network.head.name
        mask = torch.ones(1, spec.agent.mask_size, dtype=torch.bool)
        self.custom = spec.network.head.build(features, trust_code=trust_code, action_space=spec.agent.action_space)
        if not isinstance(self.custom, nn.Module):
            raise SettingsError(f"network.head: {name} should build an nn.Module")
        with on_trial(self, f"network.head: {name} failed on features [1, {features}]"):
            self._try(name, self(torch.zeros(1, features), mask if spec.agent.mask else None))

    def _try(self, name: str, distribution: object) -> None:
        if not isinstance(distribution, JointDistribution):
            raise SettingsError(f"network.head: {name} should return a reinforge.JointDistribution")
        wanted = {key: (tuple(value.shape), value.dtype) for key, value in self.example.items()}
        for action in (distribution.mode(), distribution.sample(Noise(0))):
            found = {key: (tuple(value.shape), value.dtype) for key, value in action.items()}
            if found != wanted:
                raise SettingsError(f"network.head: for one row, {name} gave the action {found}, and not {wanted}")
        shape = distribution.log_prob(action).shape
        if shape != (1,):
            raise SettingsError(f"network.head: for one row, {name} gave a log_prob of the shape {tuple(shape)}")

    def forward(self, features: Tensor, mask: Tensor | None) -> JointDistribution:
        masks = {name: part for name, part in self.masks(mask).items() if part is not None}
        for name in masks:
            shape, *others = self.mask_shapes[name]
            if not others:
                masks[name] = torch.unflatten(masks[name], -1, shape)
        distribution: JointDistribution = self.custom(features, masks)
        return distribution
