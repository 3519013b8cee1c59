"""Saves policies to a checkpoint's section, and restores them from it."""

from collections.abc import Collection, Mapping
from typing import Any

import torch

from reinforge.core.errors import CheckpointError
from reinforge.policy import Policy, PolicySpec
from reinforge.policy.building import new_policy
from reinforge.policy.policy import DeployedCritic


def policies_section(policies: Mapping[str, Policy], trained: Collection[str]) -> dict[str, Any]:
    """Returns a checkpoint's section `policies`. Raises if a policy holds state that cannot be saved."""
    for policy in policies.values():
        policy.refuse_unsaved_state()
    section = {}
    for name, policy in policies.items():
        critic = policy.deployed_critic
        section[name] = {
            "spec": policy.spec.model_dump(mode="json"),
            "weights": policy.snapshot(),
            "trained": name in trained,
            "critic": critic._asdict() if critic else None,
        }
    return section


def load_weights(policy: Policy, stored: Mapping[str, Any]) -> None:
    try:
        policy.load_snapshot(stored["weights"])
    except RuntimeError as error:
        raise CheckpointError(f"the stored weights do not fit the network: {' '.join(str(error).split())}") from None


def build_policy(stored: Mapping[str, Any], trust_code: bool) -> Policy:
    """Returns a stored policy in evaluation mode. PyTorch's global generator is left as it was."""
    with torch.random.fork_rng(devices=[]):
        policy = new_policy(PolicySpec(**stored["spec"]), trust_code)
    load_weights(policy, stored)
    if stored["critic"] is not None:
        policy.deployed_critic = DeployedCritic(**stored["critic"])
    return policy.eval()


def restore_policies(policies: Mapping[str, Policy], section: Mapping[str, Any]) -> None:
    """Loads the stored weights into a run's policies. Raises if their names or their spaces have changed."""
    if policies.keys() != section.keys():
        raise CheckpointError(f"the run had the policies {', '.join(section)}, and now has {', '.join(policies)}.")
    for name, policy in policies.items():
        difference = PolicySpec(**section[name]["spec"]).agent.difference(policy.spec.agent)
        if difference:
            raise CheckpointError(f"the env is not the one that '{name}' was trained on: {difference}.")
        load_weights(policy, section[name])
