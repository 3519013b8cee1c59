"""Checks the shapes and dtypes of what a tensor env returns. Values are checked after each rollout."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reinforge.capture.named import Tensors
from reinforge.core.contract import AgentSpec, SpaceViolation
from reinforge.core.contract.observations import pick
from reinforge.core.spaces import Space, children, choices


def torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    return torch.from_numpy(np.zeros(0, dtype)).dtype


def batch_of(name: str, value: Any, shape: tuple[int, ...]) -> Tensor:
    """Returns the tensor in this shape. Axes of size 1 may come or go after the first, but nothing is broadcast."""
    if not isinstance(value, Tensor):
        raise SpaceViolation(f"{name} should be a tensor of shape {shape}, but is {value!r:.60}")
    if value.shape[:1] != shape[:1] or [it for it in value.shape[1:] if it != 1] != [it for it in shape[1:] if it != 1]:
        raise SpaceViolation(f"{name} has shape {tuple(value.shape)}, but should have {shape}: one row for each env")
    return value.reshape(shape)


def flags_of(name: str, value: Any, shape: tuple[int, ...]) -> Tensor:
    if (flags := batch_of(name, value, shape)).dtype != torch.bool:
        raise SpaceViolation(f"{name} should have the dtype bool, but has {flags.dtype}")
    return flags


def read_state(method: str, state: Any, count: int, like: Tensors | None) -> Tensors:
    """Returns the state, which must have the same names, shapes and dtypes as `like`, the very first one."""
    if not isinstance(state, Mapping) or not all(isinstance(it, Tensor) and it.ndim for it in state.values()):
        raise SpaceViolation(f"{method} should return the state as a dict of tensors [count, ...], not {state!r:.60}")
    found, wanted = ({name: (tuple(it.shape), it.dtype) for name, it in own.items()} for own in (state, like or state))
    for name in found.keys() | wanted.keys():
        if found.get(name) != wanted.get(name):
            raise SpaceViolation(
                f"{method} gave {found.get(name, 'nothing')} for the state '{name}', which began as "
                f"{wanted.get(name, 'nothing')}. A state keeps its names, shapes and dtypes"
            )
        batch_of(f"the state '{name}'", state[name], (count, *state[name].shape[1:]))
    return dict(state)


def _mask_parts(mask: Any, space: Space, count: int) -> list[Tensor]:
    """A mask for a nested action may be nested too, and leave out the parts that have no discrete action."""
    if isinstance(mask, Tensor) or (inner := children(space)) is None:
        return [flags_of("the action mask", mask, (count, *getattr(mask, "shape", ())[1:])).reshape(count, -1)]
    masked = {key: it for key, it in inner.items() if children(it) is not None or choices(it)}
    return [part for key, child in masked.items() for part in _mask_parts(pick(mask, (key,)), child, count)]


def read_observation(observation: Any, spec: AgentSpec, count: int) -> Tensors:
    """Returns one column for each leaf, in the leaf's dtype, and the flat action mask if there is one."""
    columns = {}
    for leaf in spec.observation_leaves:
        value = batch_of(leaf.name, pick(observation, leaf.path), (count, *leaf.shape))
        if value.is_floating_point() and leaf.dtype.kind != "f":
            raise SpaceViolation(f"{leaf.name} has the dtype {value.dtype}, but its space declares {leaf.dtype}")
        columns[leaf.name] = value.to(torch_dtype(leaf.dtype), copy=True)
    if spec.mask_path:
        mask = torch.cat(_mask_parts(pick(observation, spec.mask_path), spec.action_space, count), 1)
        columns["mask"] = batch_of("the action mask", mask, (count, spec.mask_size))
    return columns
