"""What may be given to an env or a wrapper as an argument: values that a run can store and give back unchanged."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from reinforge.core.settings import InvalidSettings


def is_data(value: Any) -> bool:
    """Whether it is an array, a tensor or a pandas table. These are stored in files of their own."""
    if isinstance(value, np.ndarray):
        return not value.dtype.hasobject and not isinstance(value, np.ma.MaskedArray)
    kinds = {"torch": ["Tensor"], "pandas": ["DataFrame", "Series"]}
    # A value can only be of a library that is imported.
    loaded = [getattr(sys.modules[it], name) for it, names in kinds.items() if it in sys.modules for name in names]
    return isinstance(value, tuple(loaded))


def map_leaves(change: Callable[[Any], Any], tree: Any) -> Any:
    if type(tree) is dict:
        return {change(key): map_leaves(change, value) for key, value in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(map_leaves(change, value) for value in tree)
    return change(tree)


def storable(arguments: dict[str, Any], data: bool = True) -> dict[str, Any]:
    """Refuses all other values. Without `data`, that includes arrays and tables."""

    def plain(value: Any) -> Any:
        if isinstance(value, Path):
            return str(value)
        value = value.item() if isinstance(value, np.generic) else value
        if value is None or type(value) in (bool, int, float, str) or (data and is_data(value)):
            return value
        if type(value) is tuple:  # A dict's key.
            return tuple(map(plain, value))
        kinds = "numbers, text, lists, tuples, dicts" + ", arrays of numbers, pandas tables" * data
        advice = f"Use {kinds}, or a function of your own that makes the env or the wrapper"
        raise ValueError(f"a {type(value).__name__} cannot be written to config.yaml. {advice}")

    stored = {}
    for name, value in arguments.items():
        try:
            stored[name] = map_leaves(plain, value)
        except ValueError as error:
            raise InvalidSettings([((name,), str(error))]) from None
    return stored


def summarized(arguments: Any) -> Any:
    """With a few words in place of each array or table, for showing."""
    return map_leaves(lambda it: f"{type(it).__name__} of shape {tuple(it.shape)}" if is_data(it) else it, arguments)
