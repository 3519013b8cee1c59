"""The policy: the unit that is saved, exported and served."""

from reinforge.policy import perturbations, q_values  # noqa: F401 - registers their names
from reinforge.policy.actor import Actor
from reinforge.policy.policy import Policy
from reinforge.policy.spec import Network, PolicySpec

__all__ = ["Actor", "Network", "Policy", "PolicySpec"]
