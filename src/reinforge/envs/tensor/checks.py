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
    found = {name: it for kind in reversed(type(env).__mro__) for name, it in vars(kind).items()} | vars(env)
    return {name: it for name, it in found.items() if not name.startswith("__") and not hasattr(it, "__get__")}


def as_gymnasium(space: Any) -> Space:
    """Returns Gymnasium's form of a space. VMAS uses the old Gym's classes, and mjlab has its own."""
    if isinstance(space, spaces.Space):
        return space
    if hasattr(space, "spaces"):
        return spaces.Dict({key: as_gymnasium(it) for key, it in space.spaces.items()})
    if hasattr(space, "low"):
        low, high = (np.broadcast_to(it, space.shape).astype(space.dtype) for it in (space.low, space.high))
        return spaces.Box(low, high, dtype=space.dtype)
    return spaces.MultiDiscrete(space.nvec) if hasattr(space, "nvec") else spaces.Discrete(space.n)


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
    if not all(isinstance(name, str) and it.dtype != torch.bfloat16 for name, it in state.items()):
        raise SpaceViolation(f"{method} gave a state that cannot be saved. Use strings as keys, and no bfloat16")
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
