"""Policies in a checkpoint."""

from collections.abc import Mapping
from typing import Any

import torch

from reinforge.errors import CheckpointError
from reinforge.policy import Policy, PolicySpec


def policies_section(policies: Mapping[str, Policy]) -> dict[str, Any]:
    return {
        name: {"spec": it.spec.model_dump(mode="json"), "weights": it.state_dict()} for name, it in policies.items()
    }


def load_weights(policy: Policy, stored: Mapping[str, Any]) -> None:
    try:
        policy.load_state_dict(stored["weights"])
    except RuntimeError as error:
        raise CheckpointError(f"the stored weights do not fit the network: {' '.join(str(error).split())}") from None


def build_policy(stored: Mapping[str, Any], trust_code: bool) -> Policy:
    with torch.random.fork_rng(devices=[]):
        policy = Policy(PolicySpec(**stored["spec"]), trust_code)
    load_weights(policy, stored)
    return policy.eval()
