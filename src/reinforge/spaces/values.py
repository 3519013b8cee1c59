"""Reads numbers out of whatever an env wraps them in: lists, arrays, tensors, rows of a data frame or infos."""

import math
from collections.abc import Mapping
from contextlib import suppress
from numbers import Number
from typing import Any

import numpy as np

from reinforge.spaces.leaves import Array, Leaf, Path
from reinforge.spaces.violation import SpaceViolation

_NUMERIC = "biuf"
DEEPEST_INFO = 4
LARGEST_REWARD = float(np.finfo(np.float32).max)
"""Rewards are stored as float32."""


def _to_array(value: Any) -> Array:
    # NumPy refuses a tensor that has a gradient, is on a GPU or is bfloat16. Env workers do not import PyTorch to ask.
    if hasattr(value, "detach") and hasattr(value, "cpu"):
        if "bfloat" in str(value.dtype):
            value = value.float()
        value = value.detach().cpu()
    # A masked entry is a missing one, and NumPy would give whatever lies under the mask.
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        return np.where(value.mask, np.nan, value.data)
    return np.asarray(value)


def as_number(value: Any) -> float | None:
    """Returns the value if it is one real number, alone or inside axes of size 1, and otherwise None."""
    if isinstance(value, int | float):
        return value
    if isinstance(value, np.timedelta64 | np.complexfloating | complex | type):
        return None
    if isinstance(value, np.generic):
        return value.item() if value.dtype.kind in _NUMERIC else None
    if isinstance(value, Number):
        return float(value)  # type: ignore[arg-type]
    if isinstance(value, list | tuple):
        if len(value) == 1:
            return as_number(value[0])
        return None
    shape = getattr(value, "shape", None)
    if isinstance(shape, tuple) and all(side == 1 for side in shape):
        inner = _to_array(value).flat[0]
        return None if inner is value else as_number(inner)
    return None


def as_numbers(value: Any) -> Array | None:
    """Returns the value as an array with a numeric dtype, or None if it is ragged or holds anything but numbers."""
    try:
        array = _to_array(value)
    except (ValueError, TypeError, RuntimeError):
        # A list may mix numbers with arrays or tensors.
        if not isinstance(value, list | tuple):
            return None
        parts = [as_numbers(item) for item in value]
        squeezed = [part.squeeze() for part in parts if part is not None]
        whole = len(squeezed) == len(parts) and len({part.shape for part in squeezed}) == 1
        return np.stack(squeezed) if whole else None
    if array.dtype.kind == "O":
        numbers = [as_number(item) for item in array.flat]
        array = np.array(numbers).reshape(array.shape)
    if array.dtype.kind in _NUMERIC:
        return array
    return None


def shaped(name: str, value: Any, shape: tuple[int, ...]) -> Array:
    """Returns the value as an array of this shape. Axes of size 1 may come or go, but nothing is broadcast."""
    array = as_numbers(value)
    if array is None:
        raise SpaceViolation(f"{name} should hold numbers of shape {shape}, but is {value!r:.80}")
    if array.shape == shape:
        return array
    if array.squeeze().shape != tuple(side for side in shape if side != 1):
        raise SpaceViolation(f"{name} has shape {array.shape}, but its space declares {shape}")
    return array.reshape(shape)


def pick(value: Any, path: Path, root: str = "observation") -> Any:
    """Returns the entry of a nested observation at `path`."""
    for depth, key in enumerate(path):
        try:
            value = value[key]
        except (KeyError, IndexError, TypeError):
            if isinstance(value, Mapping):
                # JSON turns every key into text.
                if str(key) in value:
                    value = value[str(key)]
                    continue
                found = f"the keys {list(value)}"
            else:
                found = f"type {type(value).__name__}"
            where = "/".join(map(str, (root, *path[:depth])))
            raise SpaceViolation(f"{where} has {found}, and lacks the entry {key!r} that its space declares") from None
    return value


def conform(leaf: Leaf, value: Any, shape: tuple[int, ...]) -> Array:
    """Returns the value in the leaf's dtype.

    It raises where it would have to broadcast, or round or wrap an integer.
    """
    array = shaped(leaf.name, value, shape)
    if array.dtype == leaf.dtype:
        return array
    with np.errstate(invalid="ignore", over="ignore"):
        cast = array.astype(leaf.dtype)
    if leaf.dtype.kind != "f":
        changed = cast != array
        if changed.any():
            raise SpaceViolation(f"{leaf.name} holds {array[changed][0]}, which the declared dtype {leaf.dtype} cannot")
    return cast


def all_finite(array: Array) -> bool:
    # The dot product is the quickest test, but huge finite values overflow it.
    return math.isfinite(np.vdot(array, array)) or bool(np.isfinite(array).all())


def read_reward(reward: Any) -> float:
    """Returns a reward as a float. It raises unless that is one number that fits into float32."""
    try:
        value = float(reward)
    except (TypeError, ValueError):
        number = as_number(reward)
        if number is None:
            problem = f"reward should be one number, but is {reward!r:.80}"
            if as_numbers(reward) is not None:
                problem += ". Sum several objectives in a wrapper. For a reward to each agent, make both spaces Tuples"
            raise SpaceViolation(problem) from None
        value = float(number)
    # Rewards are stored as float32.
    if not -3e38 < value < 3e38:
        raise SpaceViolation(f"reward is {value}")
    return value


def check_rewards(rewards: Array) -> None:
    """Raises unless each of the rewards [rows] fits into float32."""
    if not np.abs(rewards).max() < LARGEST_REWARD:
        row = int(np.argmin(np.abs(rewards) < LARGEST_REWARD))
        raise SpaceViolation(f"reward is {rewards[row]}", row)


def read_flag(flag: Any) -> bool:
    """Reads `terminated` or `truncated`. Plain `bool` would take the list `[False]` for true, and NaN too."""
    if flag is None or isinstance(flag, bool | np.bool_):
        return bool(flag)
    number = as_number(flag)
    if number is None or math.isnan(number):
        raise SpaceViolation(f"terminated and truncated should each be true or false, but one is {flag!r:.80}")
    return bool(number)


def numbers_in(info: Any, depth: int = 0) -> dict[str, float]:
    """Returns each finite single number in an info, named by its path, as in `log/slip`."""
    found: dict[str, float] = {}
    if not isinstance(info, Mapping) or depth >= DEEPEST_INFO:
        return found
    for key, value in info.items():
        if isinstance(value, Mapping):
            found |= {f"{key}/{name}": number for name, number in numbers_in(value, depth + 1).items()}
        # A list that happens to have one item in this episode is no measurement.
        elif not isinstance(value, list | tuple):
            with suppress(Exception):  # An object that only looks like a number must not stop a run.
                number = as_number(value)
                if number is not None and math.isfinite(number):
                    found[str(key)] = float(number)
    return found


def info_of(info: Any, index: int, count: int, depth: int = 0) -> Any:
    """Returns one env's part of a vector env's info. A value that is not batched belongs to all envs."""
    if isinstance(info, Mapping) and depth < DEEPEST_INFO:
        # Gymnasium marks under `_key` which envs gave `key`.
        marks = {f"_{key}" for key in info}
        own = {}
        for key in info:
            if key not in marks and (f"_{key}" not in info or info[f"_{key}"][index]):
                own[key] = info_of(info[key], index, count, depth + 1)
        return own
    if isinstance(info, tuple):
        return tuple(info_of(part, index, count, depth + 1) for part in info)
    batched = isinstance(info, list) or (hasattr(info, "__array__") and np.ndim(info) > 0)
    if batched and len(info) == count:
        return info[index]
    return info
