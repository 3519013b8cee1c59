"""Speeds up small PyTorch functions by recording them once and replaying them as native code.

The tracer records a function's operations. Lowering turns them into a tape: a list of instructions for precompiled
kernels, with PyTorch calls for the rest. `CapturedFunction` replays the tape, and regularly checks it against eager
PyTorch. This package knows nothing of reinforcement learning.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from reinforge.capture.adam import Adam as Adam
    from reinforge.capture.devices import DeviceForUsers as DeviceForUsers
    from reinforge.capture.devices import default_device as default_device
    from reinforge.capture.function import CapturedFunction as CapturedFunction
    from reinforge.capture.function import Engine as Engine
    from reinforge.capture.function import look_for_changes as look_for_changes
    from reinforge.capture.function import watch_builtin_modules as watch_builtin_modules
    from reinforge.capture.noise import Noise as Noise
    from reinforge.capture.optimizer import flatten_parameters as flatten_parameters

_MODULES = {
    "Adam": "adam",
    "flatten_parameters": "optimizer",
    "DeviceForUsers": "devices",
    "default_device": "devices",
    "CapturedFunction": "function",
    "Engine": "function",
    "look_for_changes": "function",
    "watch_builtin_modules": "function",
    "Noise": "noise",
}


# Workers replay a tape without importing PyTorch, so each name is imported on its first use.
def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
