"""The policy: the unit that is saved, exported and served."""

from reinforge.policy import perturbations  # noqa: F401 - registers their names
from reinforge.policy.actor import Actor
from reinforge.policy.networks import q_values  # noqa: F401 - registers its name
from reinforge.policy.networks.spec import Network, PolicySpec
from reinforge.policy.policy import Policy

__all__ = ["Actor", "Network", "Policy", "PolicySpec"]
