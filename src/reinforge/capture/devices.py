"""The device on which a user's code makes new tensors."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import ModuleType

import torch


def default_device(device: torch.device) -> AbstractContextManager[object]:
    """Inside `with`, a call such as `torch.arange(4)` makes its tensor on this device."""
    keras = sys.modules.get("keras")
    if keras is None or keras.backend.backend() != "torch":
        if device.type == "cpu":
            return nullcontext()
        return device
    return _with_keras(keras, device)


@contextmanager
def _with_keras(keras: ModuleType, device: torch.device) -> Iterator[None]:
    """Left to itself, Keras moves every input to a GPU whenever the machine has one."""
    with keras.device(str(device)), nullcontext() if device.type == "cpu" else device:
        yield
