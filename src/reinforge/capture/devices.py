"""The device on which a user's code makes new tensors."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch


@contextmanager
def default_device(device: torch.device) -> Iterator[None]:
    """Inside `with`, a call such as `torch.arange(4)` makes its tensor on this device."""
    with ExitStack() as scopes:
        if device.type != "cpu":
            scopes.enter_context(device)
        # Keras would move every input to a GPU whenever the machine has one.
        if (keras := sys.modules.get("keras")) and keras.backend.backend() == "torch":
            scopes.enter_context(keras.device(str(device)))
        yield
