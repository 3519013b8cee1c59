"""Speeds up small PyTorch functions by recording them once and replaying them as native code.

The tracer records a function's operations. Lowering turns them into a tape: a list of instructions for precompiled
kernels, with PyTorch calls for the rest. `CapturedFunction` replays the tape, and regularly checks it against eager
PyTorch. This package knows nothing of reinforcement learning.
"""

from reinforge.capture.adam import Adam, flatten_parameters
from reinforge.capture.devices import default_device
from reinforge.capture.function import CapturedFunction, Engine, look_for_changes, watch_builtin_modules
from reinforge.capture.noise import Noise

# An example in the first release's manual imports `CapturedFunction` under this name.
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
