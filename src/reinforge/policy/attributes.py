"""What a module's `state_dict` leaves out: Python attributes, training modes and which parameters are frozen.

Callbacks and `forward` may change these during a run. The changes are saved, and are sent to other processes.
"""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import numpy as np
from torch import Tensor, nn

from reinforge.capture.guards import is_users, package_of

Attributes = dict[str, Any]
"""By paths such as `body.encoder.custom.temperature` and `head.output.weight.requires_grad`."""

Snapshot = dict[str, Any]
"""A `state_dict`. If attributes have changed, they are its entry `ATTRIBUTES`."""

ATTRIBUTES = "attributes"
_REQUIRES_GRAD = "requires_grad"


def is_scalar(value: Any) -> bool:
    return value is None or type(value) in (bool, int, float, str) or isinstance(value, np.number | np.bool_)


def _is_kept(module: nn.Module, key: str) -> bool:
    kind = type(module)
    return key == "training" or is_users(kind) or (package_of(kind) == "torch" and not key.startswith("_"))


def attributes_of(root: nn.Module) -> Attributes:
    found: Attributes = {f"{name}.{_REQUIRES_GRAD}": it.requires_grad for name, it in root.named_parameters()}
    for path, module in root.named_modules():
        for key, value in vars(module).items():
            if is_scalar(value) and _is_kept(module, key):
                found[f"{path}.{key}"] = value.item() if isinstance(value, np.generic) else value
    return found


def changed_attributes(root: nn.Module, initial: Attributes) -> Attributes:
    return {path: it for path, it in attributes_of(root).items() if path not in initial or it != initial[path]}


def set_attributes(root: nn.Module, attributes: Mapping[str, Any]) -> None:
    """Skips those of modules that no longer exist, and those that now hold more than a scalar."""
    modules, parameters = dict(root.named_modules()), dict(root.named_parameters())
    for path, value in attributes.items():
        owner, _, key = path.rpartition(".")
        if key == _REQUIRES_GRAD and owner in parameters:
            parameters[owner].requires_grad_(value)
        elif owner in modules and is_scalar(getattr(modules[owner], key, None)):
            vars(modules[owner])[key] = value


def without_attributes(snapshot: Snapshot) -> Snapshot:
    return {key: it for key, it in snapshot.items() if key != ATTRIBUTES}


def frozen_copy(snapshot: Snapshot) -> Snapshot:
    """A copy on the CPU, which further training leaves alone."""
    return {key: it.to("cpu", copy=True) if isinstance(it, Tensor) else deepcopy(it) for key, it in snapshot.items()}


def is_same(first: Snapshot, second: Snapshot) -> bool:
    return first.keys() == second.keys() and all(
        it.equal(second[key]) if isinstance(it, Tensor) else it == second[key] for key, it in first.items()
    )


def for_acting(snapshot: Snapshot) -> Attributes:
    """Its attributes, without those that only say how to train."""
    attributes = snapshot.get(ATTRIBUTES, {})
    return {path: it for path, it in attributes.items() if path.rpartition(".")[2] not in (_REQUIRES_GRAD, "training")}
