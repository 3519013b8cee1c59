"""Write a step once in PyTorch and replay it natively. This package knows nothing of reinforcement learning."""

from reinforge.capture.adam import Adam, flatten_parameters
from reinforge.capture.noise import Noise
from reinforge.capture.step import Engine, Step

__all__ = ["Adam", "Engine", "Noise", "Step", "flatten_parameters"]
