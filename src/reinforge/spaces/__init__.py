"""What an agent sees and does, and the checked conversions between an env's values and table columns."""

from reinforge.spaces.actions import ActionWriter
from reinforge.spaces.observations import ObservationReader
from reinforge.spaces.spec import AgentSpec
from reinforge.spaces.violation import SpaceViolation

__all__ = ["ActionWriter", "AgentSpec", "ObservationReader", "SpaceViolation"]
