"""Training and evaluation mode. A module rests in the mode that its owner gave it, and learns in that mode."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


def start_training(root: nn.Module) -> None:
    """Calls each module's own `train`, but a part that was put in evaluation mode, as a pretrained one is, stays so."""
    held = [it for it in root.modules() if not it.training]
    root.train()
    for module in held:
        module.training = False


@contextmanager
def evaluating(root: nn.Module, but: nn.Module | None = None) -> Iterator[None]:
    """Evaluation mode inside `with`, except for the part `but`. Afterwards, every module has the mode that it had."""
    modes = {it: it.training for it in root.modules()}
    if not any(modes.values()):
        yield
        return
    root.eval()
    for module in but.modules() if but is not None else ():
        module.training = modes[module]
    try:
        yield
    finally:
        root.train(modes[root])
        for module, mode in modes.items():
            module.training = mode
