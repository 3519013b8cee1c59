"""The device on which a user's code makes new tensors."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import ModuleType

import torch


def default_device(device: torch.device) -> AbstractContextManager[object]:
    """Returns a context in which a call such as `torch.arange(4)` makes its tensor on this device."""
    keras = sys.modules.get("keras")
    if keras is None or keras.backend.backend() != "torch":
        return _with_torch(device)
    return _with_keras(keras, device)


def _with_torch(device: torch.device) -> AbstractContextManager[object]:
    return nullcontext() if device.type == "cpu" else device


@contextmanager
def _with_keras(keras: ModuleType, device: torch.device) -> Iterator[None]:
    # Left to itself, Keras moves every input to a GPU whenever the machine has one.
    with keras.device(str(device)), _with_torch(device):
        yield
