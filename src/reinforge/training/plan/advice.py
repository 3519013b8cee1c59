"""Finds what is allowed, but likely a mistake. Training warns of it, and `reinforge check` notes it."""

import math
from collections.abc import Iterator, Mapping

from reinforge.policy import NetworkPolicy, Policy
from reinforge.policy.networks.encoders import Encoder
from reinforge.spaces.leaves import is_image

# For comparison, the usual network for Atari has 1.7 million.
_MANY_PARAMETERS = 10_000_000


def _oversized(name: str, policy: NetworkPolicy) -> str | None:
    """Returns a warning if a large input makes the network huge. Wide layers that the user chose get none."""
    body = policy.body
    if not isinstance(body.encoder, Encoder):
        return None
    spaces = policy.connectors.spaces
    first_layer = list(body.hidden.parameters())[:1]
    from_input = sum(weights.numel() for weights in (*body.encoder.catalog.parameters(), *first_layer))
    if from_input < _MANY_PARAMETERS:
        return None
    key = max(spaces, key=lambda leaf: math.prod(spaces[leaf].shape or ()))
    if is_image(spaces[key]):
        way_out = "Shrink the picture: wrappers=[GrayscaleObservation, {name: ResizeObservation, shape: [84, 84]}]"
    else:
        way_out = "Give it a smaller observation, or a network.encoder that suits this one"
    return (
        f"The policy '{name}' has {policy.parameter_count:,} parameters, most of them because {key} is as large as "
        f"{spaces[key].shape}. It will be slow to train, and need much data. {way_out}"
    )


def advice_on(policies: Mapping[str, Policy]) -> Iterator[str]:
    """Yields a warning for each policy whose input makes its network huge."""
    for name, policy in policies.items():
        if isinstance(policy, NetworkPolicy):
            advice = _oversized(name, policy)
            if advice:
                yield advice
