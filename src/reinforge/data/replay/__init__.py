"""Experience replay: the buffer, the samplers, and the sequences that losses see."""

from reinforge.data.replay.buffer import ReplayBuffer
from reinforge.data.replay.sampling import PrioritizedSampler, UniformSampler
from reinforge.data.replay.sequences import Sequences

__all__ = ["PrioritizedSampler", "ReplayBuffer", "Sequences", "UniformSampler"]
