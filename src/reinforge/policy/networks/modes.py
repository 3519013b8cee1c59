"""The modes in which a network runs: training or evaluation, with or without weight noise, in float32 or bfloat16."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor, nn

from reinforge.capture import Noise


def start_training(root: nn.Module) -> None:
    """Switches to training mode, except for parts that their owner put in evaluation mode, such as a pretrained one."""
    held = [module for module in root.modules() if not module.training]
    root.train()
    for module in held:
        module.training = False


@contextmanager
def evaluating(root: nn.Module, but: nn.Module | None = None) -> Iterator[None]:
    """Switches all but the part `but` to evaluation mode inside `with`, and then gives each module its mode back."""
    modes = {module: module.training for module in root.modules()}
    if not any(modes.values()):
        yield
        return
    root.eval()
    if but is not None:
        for module in but.modules():
            module.training = modes[module]
    try:
        yield
    finally:
        root.train(modes[root])
        for module, mode in modes.items():
            module.training = mode


WEIGHT_NOISE: ContextVar[Noise | None] = ContextVar("weight_noise", default=None)


@contextmanager
def weight_noise(noise: Noise | None) -> Iterator[None]:
    """Inside `with`, noisy layers draw from `noise`. Elsewhere they use their mean weights."""
    token = WEIGHT_NOISE.set(noise)
    try:
        yield
    finally:
        WEIGHT_NOISE.reset(token)


_bfloat16: ContextVar[bool] = ContextVar("bfloat16", default=False)


@contextmanager
def bfloat16(enabled: bool) -> Iterator[None]:
    """Inside `with`, the layers that `in_precision` calls multiply in bfloat16."""
    token = _bfloat16.set(enabled)
    try:
        yield
    finally:
        _bfloat16.reset(token)


def in_precision(layers: Callable[[], Tensor], device: torch.device) -> Tensor:
    """Runs wide layers in the precision that is in force. Memories, distributions and losses always need float32."""
    if not _bfloat16.get():
        return layers()
    with torch.autocast(device.type, torch.bfloat16, cache_enabled=False):
        return layers().float()
