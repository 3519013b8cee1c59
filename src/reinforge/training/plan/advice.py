"""Finds what is allowed, but likely a mistake. Training warns of it, and `reinforge check` notes it."""

import math
from collections.abc import Iterator, Mapping

from reinforge.policy import NetworkPolicy, Policy
from reinforge.spaces.leaves import is_image

# For comparison, the usual network for Atari has 1.7 million.
_MANY_PARAMETERS = 10_000_000


def _oversized(name: str, policy: NetworkPolicy) -> str | None:
    """Returns a warning if a large input makes the network huge. Wide layers that the user chose get none."""
    body, spaces = policy.body, policy.connectors.spaces
    from_input = sum(it.numel() for it in (*body.encoder.catalog.parameters(), *list(body.hidden.parameters())[:1]))
    if from_input < _MANY_PARAMETERS:
        return None
    key = max(spaces, key=lambda it: math.prod(spaces[it].shape or ()))
    way_out = (
        "Shrink the picture: wrappers=[GrayscaleObservation, {name: ResizeObservation, shape: [84, 84]}]"
        if is_image(spaces[key])
        else "Give it a smaller observation, or a network.encoder that suits this one"
    )
    return (
        f"The policy '{name}' has {policy.parameter_count:,} parameters, most of them because {key} is as large as "
        f"{spaces[key].shape}. It will be slow to train, and need much data. {way_out}"
    )


def advice_on(policies: Mapping[str, Policy]) -> Iterator[str]:
    for name, policy in policies.items():
        advice = _oversized(name, policy) if isinstance(policy, NetworkPolicy) else None
        if advice:
            yield advice
