"""The hidden layers between the encoder and the output, which `network.body` chooses."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from reinforge.core.errors import SettingsError
from reinforge.core.registry import register
from reinforge.core.settings import Count
from reinforge.policy.networks.layers import activation, linear, mlp, normalization
from reinforge.policy.networks.modes import on_trial
from reinforge.policy.networks.spec import Network


@register("body", "mlp")
def plain(inputs: int, network: Network, noisy: bool) -> nn.Sequential:
    """One linear layer for each width in `hidden`, followed by any normalisation and the activation."""
    return mlp([inputs, *(network.hidden or ())], network, noisy)


class _Block(nn.Module):
    def __init__(self, width: int, inner: int, network: Network, noisy: bool) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *normalization(width, network.norm or "layer"),
            linear(width, inner, network, noisy=noisy),
            activation(network),
            linear(inner, width, network, gain=1.0, noisy=noisy),
        )

    def forward(self, features: Tensor) -> Tensor:
        change: Tensor = self.layers(features)
        return features + change


@register("body", "residual")
def residual(inputs: int, network: Network, noisy: bool, expansion: Count = 2) -> nn.Sequential:
    """One residual block for each width in `hidden`, as in SimBa. Its inner layer is `expansion` times as wide."""
    if not network.hidden:
        raise SettingsError("network.hidden: a residual body needs the width of each block, as in [128, 128]")
    layers = nn.Sequential()
    for before, width in pairwise([0, *network.hidden]):
        if before != width:
            layers.append(linear(before or inputs, width, network, gain=1.0, noisy=noisy))
        layers.append(_Block(width, expansion * width, network, noisy))
    return layers.extend(normalization(network.hidden[-1], network.norm or "layer"))


class _OverRows(nn.Module):
    """Gives a user's module a single batch axis, however many leading axes its input has."""

    def __init__(self, custom: nn.Module) -> None:
        super().__init__()
        self.custom = custom

    def forward(self, features: Tensor) -> Tensor:
        return torch.unflatten(self.custom(features.flatten(0, -2)), 0, features.shape[:-1])


def is_built_in(network: Network) -> bool:
    return network.body.name in ("mlp", "residual")


def takes_widths(network: Network) -> bool:
    """Returns whether the body makes use of `network.hidden`."""
    return is_built_in(network) or network.body.takes("hidden")


def hidden_layers(network: Network, inputs: int, trust_code: bool, noisy: bool = False) -> tuple[nn.Sequential, int]:
    """Returns the layers, which take [..., inputs], and the number of features that they give."""
    part = network.body
    widths = network.hidden or ()
    if is_built_in(network):
        return part.build(inputs, network=network, noisy=noisy), (inputs, *widths)[-1]
    custom = part.build(inputs, trust_code=trust_code, hidden=widths)
    if not isinstance(custom, nn.Module):
        raise SettingsError(f"network.body: {part.name} should build an nn.Module")
    with on_trial(custom, f"network.body: {part.name} failed on features [2, {inputs}]"):
        features = custom(torch.zeros(2, inputs))
    if not isinstance(features, Tensor) or features.ndim != 2 or len(features) != 2:
        raise SettingsError(f"network.body: {part.name} should return one tensor of shape [batch, features]")
    return nn.Sequential(_OverRows(custom)), features.shape[1]


def check_body(network: Network) -> None:
    """Raises for settings that a user's body would ignore."""
    for prefix, own in {"network": network, "network.critic": network.for_critic()}.items():
        if own.hidden and not takes_widths(own):
            raise SettingsError(
                f"{prefix}.hidden: {own.body.name} has no argument `hidden` to receive it. Set it to []."
            )
        if own.norm not in (None, "none") and not is_built_in(own):
            raise SettingsError(f"{prefix}.norm: applies only to built-in layers, not to {own.body.name}")
