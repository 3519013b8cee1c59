"""A policy maps observations to actions. It is the unit that is saved, exported and served."""

from reinforge.policy import history, normalization, perturbations  # noqa: F401 - importing registers their parts
from reinforge.policy.actor import Actor
from reinforge.policy.network_policy import NetworkPolicy
from reinforge.policy.networks import board, continuous, q_values  # noqa: F401
from reinforge.policy.networks.spec import Network, PolicySpec
from reinforge.policy.policy import Policy

__all__ = ["Actor", "Network", "NetworkPolicy", "Policy", "PolicySpec"]
