"""Checks a tensor env's definition, and the shapes and dtypes of what it returns. The adapter checks the values."""

import zlib
from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from reinforge.capture.named import Tensors
from reinforge.core.errors import SettingsError
from reinforge.core.python_state import pickled
from reinforge.envs.tensor.env import TensorEnv
from reinforge.spaces import AgentSpec, SpaceViolation
from reinforge.spaces.leaves import Space, children, choices
from reinforge.spaces.values import pick


def check_definition(env: TensorEnv) -> None:
    """Raises if the env lacks a space or a method, or has a `max_steps` that is no count."""
    kind = type(env).__name__
    for name in ("observation_space", "action_space"):
        if not hasattr(env, name):
            raise SettingsError(f"env: {kind} needs the attribute {name}")
    for name in TensorEnv._captured_methods:
        if getattr(type(env), name) is getattr(TensorEnv, name):
            raise SettingsError(f"env: {kind} needs the method {name}")
    if env.max_steps is not None and not (isinstance(env.max_steps, Integral) and env.max_steps > 0):
        raise SettingsError(f"env: {kind}.max_steps should be a positive integer or None, not {env.max_steps!r:.60}")


def attribute_checksums(env: TensorEnv) -> dict[str, tuple[int, int]]:
    """Returns a value for each attribute that changes when the attribute does, or when a tensor is written in place."""
    checksums = {}
    for name, value in attributes_of(env).items():
        content = pickled(value)
        # What cannot be pickled, such as an open file, is no part of the dynamics.
        if content is not None:
            version = value._version if isinstance(value, Tensor) else 0
            checksums[name] = (zlib.crc32(content), version)
    return checksums


def attributes_of(env: TensorEnv) -> dict[str, Any]:
    """Returns the env's own attributes and those of its classes, without calling any property."""
    found: dict[str, Any] = {}
    for holder in (*reversed(type(env).__mro__), env):
        found.update(vars(holder))
    return {name: value for name, value in found.items() if not name.startswith("__") and not hasattr(value, "__get__")}


def as_gymnasium(space: Any) -> Space:
    """Returns Gymnasium's form of a space. VMAS uses the old Gym's classes, and mjlab has its own."""
    if isinstance(space, spaces.Space):
        return space
    if hasattr(space, "spaces"):
        return spaces.Dict({key: as_gymnasium(child) for key, child in space.spaces.items()})
    if hasattr(space, "low"):
        low = np.broadcast_to(space.low, space.shape).astype(space.dtype)
        high = np.broadcast_to(space.high, space.shape).astype(space.dtype)
        return spaces.Box(low, high, dtype=space.dtype)
    if hasattr(space, "nvec"):
        return spaces.MultiDiscrete(space.nvec)
    return spaces.Discrete(space.n)


def torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    return torch.from_numpy(np.zeros(0, dtype)).dtype


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    """Returns the shape without its axes of size 1, except for the first."""
    return [*shape[:1], *(size for size in shape[1:] if size != 1)]


def batch_of(name: str, value: Any, shape: tuple[int, ...]) -> Tensor:
    """Returns the tensor in this shape. Axes of size 1 may come or go after the first, but nothing is broadcast."""
    if not isinstance(value, Tensor):
        raise SpaceViolation(f"{name} should be a tensor of shape {shape}, but is {value!r:.60}")
    if _squeezed(value.shape) != _squeezed(shape):
        raise SpaceViolation(f"{name} has shape {tuple(value.shape)}, but should have {shape}: one row for each env")
    return value.reshape(shape)


def flags_of(name: str, value: Any, shape: tuple[int, ...]) -> Tensor:
    """Returns the tensor in this shape, as `batch_of` does, and raises unless its dtype is bool."""
    flags = batch_of(name, value, shape)
    if flags.dtype != torch.bool:
        raise SpaceViolation(f"{name} should have the dtype bool, but has {flags.dtype}")
    return flags


def _forms(state: Mapping[str, Tensor]) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    return {name: (tuple(tensor.shape), tensor.dtype) for name, tensor in state.items()}


def read_state(method: str, state: Any, count: int, like: Tensors | None) -> Tensors:
    """Returns the state, which must have the same names, shapes and dtypes as `like`, the very first one."""
    if not isinstance(state, Mapping) or not all(isinstance(part, Tensor) and part.ndim for part in state.values()):
        raise SpaceViolation(f"{method} should return the state as a dict of tensors [count, ...], not {state!r:.60}")
    if not all(isinstance(name, str) and part.dtype != torch.bfloat16 for name, part in state.items()):
        raise SpaceViolation(f"{method} gave a state that cannot be saved. Use strings as keys, and no bfloat16")
    found = _forms(state)
    wanted = _forms(like or state)
    for name in found.keys() | wanted.keys():
        if found.get(name) != wanted.get(name):
            raise SpaceViolation(
                f"{method} gave {found.get(name, 'nothing')} for the state '{name}', which began as "
                f"{wanted.get(name, 'nothing')}. A state keeps its names, shapes and dtypes"
            )
        batch_of(f"the state '{name}'", state[name], (count, *state[name].shape[1:]))
    return dict(state)


def _mask_parts(mask: Any, space: Space, count: int) -> list[Tensor]:
    """Returns the parts [count, choices] of a mask, in the order of the action's leaves."""
    inner = None if isinstance(mask, Tensor) else children(space)
    if inner is None:
        shape = (count, *getattr(mask, "shape", ())[1:])
        return [flags_of("the action mask", mask, shape).reshape(count, -1)]
    # A mask for a nested action may be nested too, and leave out the parts that have no discrete action.
    masked = {key: child for key, child in inner.items() if children(child) is not None or choices(child)}
    return [part for key, child in masked.items() for part in _mask_parts(pick(mask, (key,)), child, count)]


def read_observation(observation: Any, spec: AgentSpec, count: int) -> Tensors:
    """Returns one column for each leaf, in the leaf's dtype, and the flat action mask if there is one."""
    columns = {}
    for leaf in spec.observation_leaves:
        value = batch_of(leaf.name, pick(observation, leaf.path), (count, *leaf.shape))
        dtype = torch_dtype(leaf.dtype)
        # The values are checked only after the rollout, so a cast here would round or wrap them unnoticed.
        if leaf.dtype.kind != "f" and torch.promote_types(value.dtype, dtype) != dtype:
            raise SpaceViolation(
                f"{leaf.name} has the dtype {value.dtype}, but its space declares {leaf.dtype}. "
                f"If its values fit, convert it with .to({dtype})"
            )
        columns[leaf.name] = value.to(dtype, copy=True)
    if spec.mask_path:
        mask = torch.cat(_mask_parts(pick(observation, spec.mask_path), spec.action_space, count), 1)
        columns["mask"] = batch_of("the action mask", mask, (count, spec.mask_size))
    return columns
