"""Builds the kind of policy that a spec describes."""

from reinforge.core.registry import import_path
from reinforge.policy.network_policy import NetworkPolicy
from reinforge.policy.networks.spec import PolicySpec
from reinforge.policy.policy import Policy

# The setting of `network` that asks for each other kind. Those lie in higher packages, so they go by their paths.
_OTHER_KINDS = {"language_model": "reinforge.language.policy:LanguagePolicy"}


def new_policy(spec: PolicySpec, trust_code: bool = True) -> Policy:
    """Returns an untrained policy of the kind that the spec's `network` asks for."""
    for setting, path in _OTHER_KINDS.items():
        if getattr(spec.network, setting):
            policy: Policy = import_path(path)(spec, trust_code)
            return policy
    return NetworkPolicy(spec, trust_code)
