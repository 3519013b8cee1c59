"""Learning from stored rows: the ring, sampling, and the windows that losses see."""

from reinforge.replay.batch import Batch
from reinforge.replay.ring import Ring
from reinforge.replay.sampling import Prioritized, Uniform
from reinforge.replay.windows import Windows

__all__ = ["Batch", "Prioritized", "Ring", "Uniform", "Windows"]
