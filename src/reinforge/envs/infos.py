"""Finds the numbers in an env's info, which may hold anything."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from reinforge.core.contract.values import as_number

_DEEPEST = 4


def numbers_in(info: Any, depth: int = 0) -> dict[str, float]:
    """Each finite single number, named by its path, as in `log/slip`."""
    found: dict[str, float] = {}
    for key, value in info.items() if isinstance(info, Mapping) and depth < _DEEPEST else ():
        if isinstance(value, Mapping):
            found |= {f"{key}/{name}": number for name, number in numbers_in(value, depth + 1).items()}
        # A list that happens to have one item in this episode is no measurement.
        elif not isinstance(value, list | tuple):
            with suppress(Exception):  # An object that only looks like a number must not stop a run.
                if (number := as_number(value)) is not None and math.isfinite(number):
                    found[str(key)] = float(number)
    return found


def info_of(info: Any, index: int, count: int, depth: int = 0) -> Any:
    """One env's part of a vector env's info. A value that is not batched belongs to all of them."""
    if isinstance(info, Mapping) and depth < _DEEPEST:
        # Gymnasium marks under `_key` which envs gave `key`.
        given = [it for it in info if not str(it).startswith("_") and (f"_{it}" not in info or info[f"_{it}"][index])]
        return {key: info_of(info[key], index, count, depth + 1) for key in given}
    if isinstance(info, tuple):
        return tuple(info_of(part, index, count, depth + 1) for part in info)
    batched = isinstance(info, list) or (hasattr(info, "__array__") and np.ndim(info) > 0)
    return info[index] if batched and len(info) == count else info
