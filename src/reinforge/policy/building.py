"""Builds the kind of policy that a spec describes."""

from reinforge.language.policy import LanguagePolicy
from reinforge.policy.networks.spec import PolicySpec
from reinforge.policy.policy import Policy


def new_policy(spec: PolicySpec, trust_code: bool = True) -> Policy:
    return (LanguagePolicy if spec.network.language_model else Policy)(spec, trust_code)
