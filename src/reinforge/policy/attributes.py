"""Reads and sets what a `state_dict` leaves out: Python attributes, training modes and `requires_grad`.

Callbacks and `forward` may change these during a run, so they are saved and sent to other processes.
"""

from collections.abc import Mapping
from contextlib import suppress
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import nn

from reinforge.capture.guards import is_users, package_of
from reinforge.policy.packing import (
    OF_ANY_MODULE,
    Unsavable,
    copied,
    equal,
    holds_arrays,
    ids_in,
    is_dense,
    is_scalar,
    pack,
    refilled,
    try_pack,
    unpack,
)

Attributes = dict[str, Any]
"""The keys are paths, such as `body.encoder.custom.temperature` and `head.output.weight.requires_grad`.

A list, a dict or another object is there as `{"packed": ...}`.
"""

Snapshot = dict[str, Any]
"""A `state_dict`, with the changed attributes under the key `ATTRIBUTES` if there are any."""

ATTRIBUTES = "attributes"
_REQUIRES_GRAD = "requires_grad"
_PACKED = "packed"


def is_array(value: Any) -> bool:
    """Returns whether the value is a tensor or an array of numbers, and not one that is learned."""
    if is_dense(value):
        return not (value.requires_grad and value.is_leaf)
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf"


def memory_of(*roots: nn.Module) -> set[int]:
    """Returns the addresses of the storage of the modules' parameters and buffers."""
    tensors = (tensor for root in roots for tensor in (*root.parameters(), *root.buffers()))
    return {tensor.untyped_storage().data_ptr() for tensor in tensors if is_dense(tensor)}


def _is_kept(module: nn.Module, key: str) -> bool:
    kind = type(module)
    is_of_torch = package_of(kind) == "torch" and not key.startswith("_")
    return key in ("training", "reward_scale") or is_users(kind) or is_of_torch


def attributes_of(root: nn.Module, containers: bool = True) -> Attributes:
    """Returns copies of the attributes of all modules. Without `containers`, only scalars and arrays count."""
    found: Attributes = {f"{name}.{_REQUIRES_GRAD}": weight.requires_grad for name, weight in root.named_parameters()}
    saved: set[int] = set()
    for path, module in root.named_modules():
        is_of_user = is_users(type(module))
        for key, value in vars(module).items():
            if is_scalar(value):
                if _is_kept(module, key):
                    found[f"{path}.{key}"] = value.item() if isinstance(value, np.generic) else value
            elif is_of_user and is_array(value):
                found[f"{path}.{key}"] = copied(value)
            elif is_of_user and containers and key not in OF_ANY_MODULE:
                saved = saved or ids_in(root)
                packed = try_pack(value, saved)
                if packed is not None:
                    found[f"{path}.{key}"] = {_PACKED: copied(packed)}
    return found


def _is_packed(value: Any) -> bool:
    return type(value) is dict


def changed_attributes(root: nn.Module, initial: Attributes, containers: bool = True) -> Attributes:
    """Returns the attributes that differ from `initial`. Arrays always count, since a constructor may draw them."""
    changed = {}
    for path, value in attributes_of(root, containers).items():
        has_arrays = is_array(value) or (_is_packed(value) and holds_arrays(value[_PACKED]))
        if has_arrays or path not in initial or not equal(value, initial[path]):
            changed[path] = value
    return changed


def set_attributes(root: nn.Module, attributes: Mapping[str, Any]) -> None:
    """Sets attributes, but not on modules that are gone, nor over something that is now of another kind."""
    modules = dict(root.named_modules())
    parameters = dict(root.named_parameters())
    device = next(iter(parameters.values()), torch.empty(0)).device
    taken = memory_of(root)
    saved = ids_in(root)
    for path, value in attributes.items():
        owner, _, key = path.rpartition(".")
        if key == _REQUIRES_GRAD and owner in parameters:
            parameters[owner].requires_grad_(value)
            continue
        if owner not in modules or key in modules[owner]._buffers:
            continue
        present = getattr(modules[owner], key, None)
        is_single = is_scalar(present) or isinstance(present, Enum)
        if _is_packed(value):
            with suppress(Unsavable):
                # What is unchanged stays the very same object, so that no recording goes out of date.
                if id(present) not in saved and not equal(pack(present, saved), value[_PACKED]):
                    vars(modules[owner])[key] = unpack(copied(value[_PACKED], device), present, taken)
        elif is_single or is_array(present) or (value is None and isinstance(present, dict | list)):
            if is_dense(present) and is_dense(value):
                value = refilled(present, value, taken)
            elif is_array(value):
                value = present if equal(present, value) else copied(value, device)
            vars(modules[owner])[key] = value


def restore_attributes(root: nn.Module, initial: Attributes, changed: Attributes) -> None:
    """Sets all attributes as they were saved. One that was added since is removed, as it would hide a class default."""
    modules = dict(root.named_modules())
    for path in attributes_of(root, containers=False).keys() - initial.keys() - changed.keys():
        owner, _, key = path.rpartition(".")
        if owner in modules and hasattr(type(modules[owner]), key):
            del vars(modules[owner])[key]
    set_attributes(root, initial | changed)


def without_attributes(snapshot: Snapshot) -> Snapshot:
    """Returns the `state_dict` in a snapshot."""
    return {key: value for key, value in snapshot.items() if key != ATTRIBUTES}


def frozen_copy(snapshot: Snapshot) -> Snapshot:
    """Returns a copy on the CPU, which further training leaves alone."""
    return {key: copied(value) for key, value in snapshot.items()}


def is_same(first: Snapshot, second: Snapshot) -> bool:
    """Returns whether two snapshots have equal weights and attributes, on whichever devices."""
    return equal(dict(first), dict(second))


def for_acting(snapshot: Snapshot) -> Attributes:
    """Returns a snapshot's attributes, without the modes and `requires_grad`, which only concern training."""
    attributes = snapshot.get(ATTRIBUTES, {})
    of_training = (_REQUIRES_GRAD, "training")
    return {path: value for path, value in attributes.items() if path.rpartition(".")[2] not in of_training}
