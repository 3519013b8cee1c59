"""Reads and sets what a `state_dict` leaves out: Python attributes, training modes and `requires_grad`.

Callbacks and `forward` may change these during a run, so they are saved and sent to other processes.
"""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any, TypeGuard

import numpy as np
import torch
from torch import Tensor, nn

from reinforge.capture.guards import is_users, package_of

Attributes = dict[str, Any]
"""The keys are paths, such as `body.encoder.custom.temperature` and `head.output.weight.requires_grad`."""

Snapshot = dict[str, Any]
"""A `state_dict`, with the changed attributes under the key `ATTRIBUTES` if there are any."""

ATTRIBUTES = "attributes"
_REQUIRES_GRAD = "requires_grad"


def is_scalar(value: Any) -> bool:
    return value is None or type(value) in (bool, int, float, str) or isinstance(value, np.number | np.bool_)


def _is_dense(value: Any) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.layout == torch.strided and not nn.parameter.is_lazy(value)


def is_array(value: Any) -> bool:
    if _is_dense(value):
        return not (value.requires_grad and value.is_leaf)
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf"


def _equal(first: Any, second: Any) -> bool:
    if type(first) is dict and type(second) is dict:
        return first.keys() == second.keys() and all(_equal(it, second[key]) for key, it in first.items())
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.equal(second.to(first.device))
    if isinstance(first, Tensor | np.ndarray) or isinstance(second, Tensor | np.ndarray):
        return type(first) is type(second) and np.array_equal(first, second)
    return bool(first == second)


def memory_of(*roots: nn.Module) -> set[int]:
    tensors = (it for root in roots for it in (*root.parameters(), *root.buffers()))
    return {it.untyped_storage().data_ptr() for it in tensors if _is_dense(it)}


def refilled(present: Tensor, value: Tensor, taken: set[int]) -> Tensor:
    """Copies `value` into `present`, which an optimiser may hold. If its memory is `taken`, returns a new one."""
    place = present.untyped_storage().data_ptr()
    is_free = place not in taken and present.is_contiguous()
    taken.add(place)
    if (present.shape, present.dtype) == (value.shape, value.dtype):
        if _equal(present, value):
            return present
        if is_free:
            present.detach().copy_(value)
            return present
    return value.to(present.device, copy=True)


def _copied(value: Any, device: torch.device | str = "cpu") -> Any:
    return value.detach().to(device, copy=True) if isinstance(value, Tensor) else deepcopy(value)


def _is_kept(module: nn.Module, key: str) -> bool:
    kind = type(module)
    return key == "training" or is_users(kind) or (package_of(kind) == "torch" and not key.startswith("_"))


def attributes_of(root: nn.Module) -> Attributes:
    found: Attributes = {f"{name}.{_REQUIRES_GRAD}": it.requires_grad for name, it in root.named_parameters()}
    for path, module in root.named_modules():
        for key, value in vars(module).items():
            if is_scalar(value) and _is_kept(module, key):
                found[f"{path}.{key}"] = value.item() if isinstance(value, np.generic) else value
            elif is_array(value) and is_users(type(module)):
                found[f"{path}.{key}"] = _copied(value)
    return found


def changed_attributes(root: nn.Module, initial: Attributes) -> Attributes:
    """Returns the attributes that differ from `initial`. Arrays always count, since a constructor may draw them."""
    present = attributes_of(root).items()
    return {path: it for path, it in present if path not in initial or is_array(it) or not _equal(it, initial[path])}


def set_attributes(root: nn.Module, attributes: Mapping[str, Any]) -> None:
    """Sets attributes, but not on modules that are gone, nor over something that is no scalar or array."""
    modules, parameters = dict(root.named_modules()), dict(root.named_parameters())
    taken = memory_of(root)
    for path, value in attributes.items():
        owner, _, key = path.rpartition(".")
        if key == _REQUIRES_GRAD and owner in parameters:
            parameters[owner].requires_grad_(value)
        elif owner in modules and (is_scalar(present := getattr(modules[owner], key, None)) or is_array(present)):
            if _is_dense(present) and _is_dense(value):
                value = refilled(present, value, taken)
            elif is_array(value):
                device = next(iter(parameters.values()), torch.empty(0)).device
                value = present if _equal(present, value) else _copied(value, device)
            if key not in modules[owner]._buffers:
                vars(modules[owner])[key] = value


def restore_attributes(root: nn.Module, initial: Attributes, changed: Attributes) -> None:
    """Sets all attributes as they were saved. One that was added since is removed, as it would hide a class default."""
    modules = dict(root.named_modules())
    for path in attributes_of(root).keys() - initial.keys() - changed.keys():
        owner, _, key = path.rpartition(".")
        if owner in modules and hasattr(type(modules[owner]), key):
            del vars(modules[owner])[key]
    set_attributes(root, initial | changed)


def without_attributes(snapshot: Snapshot) -> Snapshot:
    return {key: it for key, it in snapshot.items() if key != ATTRIBUTES}


def frozen_copy(snapshot: Snapshot) -> Snapshot:
    """Returns a copy on the CPU, which further training leaves alone."""
    return {key: _copied(it) for key, it in snapshot.items()}


def is_same(first: Snapshot, second: Snapshot) -> bool:
    return _equal(dict(first), dict(second))


def for_acting(snapshot: Snapshot) -> Attributes:
    """Returns a snapshot's attributes, without the modes and `requires_grad`, which only concern training."""
    attributes = snapshot.get(ATTRIBUTES, {})
    return {path: it for path, it in attributes.items() if path.rpartition(".")[2] not in (_REQUIRES_GRAD, "training")}
