"""Write a step once in PyTorch and replay it natively. This package knows nothing of reinforcement learning."""

from reinforge.capture.adam import Adam, flatten_parameters
from reinforge.capture.devices import default_device
from reinforge.capture.function import CapturedFunction, Engine, look_for_changes, watch_builtin_modules
from reinforge.capture.noise import Noise

# An example in the manual of the first release imports it under this name.
Step = CapturedFunction

__all__ = [
    "Adam",
    "CapturedFunction",
    "Engine",
    "Noise",
    "Step",
    "default_device",
    "flatten_parameters",
    "look_for_changes",
    "watch_builtin_modules",
]
