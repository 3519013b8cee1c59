"""The device on which a user's code makes new tensors."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from types import ModuleType

import torch

from reinforge.capture.guards import holds_users_code


def default_device(device: torch.device) -> AbstractContextManager[object]:
    """Returns a context in which a call such as `torch.arange(4)` makes its tensor on this device."""
    keras = sys.modules.get("keras")
    if keras is None or keras.backend.backend() != "torch":
        return _with_torch(device)
    return _with_keras(keras, device)


class DeviceForUsers:
    """Gives `default_device` only if these objects hold a user's code, since it more than doubles the time that an
    operation takes to launch. Reinforge's own code names each device.
    """

    def __init__(self, *reads: object) -> None:
        self._reads = reads

    @cached_property
    def _has_users_code(self) -> bool:
        return holds_users_code(self._reads)

    def __call__(self, device: torch.device) -> AbstractContextManager[object]:
        if "keras" in sys.modules or (device.type != "cpu" and self._has_users_code):
            return default_device(device)
        return nullcontext()


def _with_torch(device: torch.device) -> AbstractContextManager[object]:
    return nullcontext() if device.type == "cpu" else device


@contextmanager
def _with_keras(keras: ModuleType, device: torch.device) -> Iterator[None]:
    # Left to itself, Keras moves every input to a GPU whenever the machine has one.
    with keras.device(str(device)), _with_torch(device):
        yield
