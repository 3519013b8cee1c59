"""Checks the arguments of envs and wrappers, which must be values that a run can store and load unchanged."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from reinforge.core.settings import InvalidSettings


def is_data(value: Any) -> bool:
    """Returns whether the value is an array, a tensor or a pandas table. These are stored in files of their own."""
    if isinstance(value, np.ndarray):
        return not value.dtype.hasobject and not isinstance(value, np.ma.MaskedArray)
    # A value cannot come from a library that was never imported, so none is imported here.
    kinds = []
    if "torch" in sys.modules:
        kinds.append(sys.modules["torch"].Tensor)
    if "pandas" in sys.modules:
        kinds += [sys.modules["pandas"].DataFrame, sys.modules["pandas"].Series]
    return isinstance(value, tuple(kinds))


def map_leaves(change: Callable[[Any], Any], tree: Any) -> Any:
    """Returns a copy of nested dicts, lists and tuples, with `change` applied to all other values and to the keys."""
    if type(tree) is dict:
        return {change(key): map_leaves(change, value) for key, value in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(map_leaves(change, value) for value in tree)
    return change(tree)


def storable(arguments: dict[str, Any], data: bool = True) -> dict[str, Any]:
    """Returns the arguments as plain values, and raises for any that cannot be stored.

    Arrays and tables are allowed only if `data` is true.
    """

    def plain(value: Any) -> Any:
        if isinstance(value, Path):
            return str(value)
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or type(value) in (bool, int, float, str) or (data and is_data(value)):
            return value
        if type(value) is tuple:  # Only a dict's key reaches here as a tuple.
            return tuple(map(plain, value))
        kinds = "numbers, text, lists, tuples, dicts"
        if data:
            kinds += ", arrays of numbers, pandas tables"
        advice = f"Use {kinds}, or a function of your own that makes the env or the wrapper"
        raise ValueError(f"a {type(value).__name__} cannot be written to config.yaml. {advice}")

    stored = {}
    for name, value in arguments.items():
        try:
            stored[name] = map_leaves(plain, value)
        except ValueError as error:
            raise InvalidSettings([((name,), str(error))]) from None
    return stored


def _summary(value: Any) -> Any:
    if is_data(value):
        return f"{type(value).__name__} of shape {tuple(value.shape)}"
    return value


def summarized(arguments: Any) -> Any:
    """Returns the arguments for display, with each array or table replaced by its type and shape."""
    return map_leaves(_summary, arguments)
