"""The modes in which a network runs: training or evaluation, with or without weight noise, in float32 or bfloat16."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from reinforge.capture import Noise
from reinforge.core.errors import ReinforgeError, SettingsError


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


@contextmanager
def on_trial(module: nn.Module, failure: str) -> Iterator[None]:
    """Inside `with`, a user's module is tried without changing it. What it raises is reported after `failure`."""
    try:
        with torch.no_grad(), evaluating(module):
            yield
    except ReinforgeError:
        raise
    except Exception as error:
        raise SettingsError(f"{failure}: {type(error).__name__}: {error}") from error


@contextmanager
def holding(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    """Inside `with`, the variable has this value."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


WEIGHT_NOISE: ContextVar[Noise | None] = ContextVar("weight_noise", default=None)
_bfloat16: ContextVar[bool] = ContextVar("bfloat16", default=False)


def weight_noise(noise: Noise | None) -> AbstractContextManager[None]:
    """Inside `with`, noisy layers draw from `noise`. Elsewhere they use their mean weights."""
    return holding(WEIGHT_NOISE, noise)


def bfloat16(enabled: bool) -> AbstractContextManager[None]:
    """Inside `with`, the layers that `in_precision` calls multiply in bfloat16."""
    return holding(_bfloat16, enabled)


def in_precision(layers: Callable[[], Tensor], device: torch.device) -> Tensor:
    """Runs wide layers in the precision that is in force. Memories, distributions and losses always need float32."""
    if not _bfloat16.get():
        return layers()
    with torch.autocast(device.type, torch.bfloat16, cache_enabled=False):
        return layers().float()
