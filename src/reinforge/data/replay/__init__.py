"""Learning from stored rows: the ring, sampling, and the windows that losses see."""

from reinforge.data.replay.buffer import Ring
from reinforge.data.replay.sampling import Prioritized, Uniform
from reinforge.data.replay.sequences import Windows

__all__ = ["Prioritized", "Ring", "Uniform", "Windows"]
