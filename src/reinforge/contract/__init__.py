"""What an agent sees and does, and the checked conversions between an env's values and table columns."""

from reinforge.contract.actions import ActionWriter
from reinforge.contract.observations import ObservationReader
from reinforge.contract.spec import AgentSpec, Breach

__all__ = ["ActionWriter", "AgentSpec", "Breach", "ObservationReader"]
