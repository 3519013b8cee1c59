"""What an agent sees and does, and the checked conversions between an env's values and table columns."""

from reinforge.core.contract.actions import ActionWriter
from reinforge.core.contract.observations import ObservationReader
from reinforge.core.contract.spec import AgentSpec
from reinforge.core.contract.violation import SpaceViolation

__all__ = ["ActionWriter", "AgentSpec", "ObservationReader", "SpaceViolation"]
