"""Finds the layers of a wrapped env, and the Python objects that they hold."""

import sys
import sysconfig
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

from reinforge.core.python_state import Children, items_of, own_attributes, walk

_DEEPEST = 3
_MOST_ITEMS = 64
_INNER = ("env", "aec_env")
_LIBRARY_FOLDERS = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


def layers_of(env: Any) -> list[Any]:
    """Returns the env's wrappers, outermost first, and then the env itself."""
    layers = [env]
    while True:
        own = own_attributes(layers[-1])
        inner = [own[name] for name in _INNER if hasattr(own.get(name), "step")]
        if not inner or any(inner[0] is layer for layer in layers):
            return layers
        layers.append(inner[0])


def close_env(env: Any) -> None:
    """Closes an env. One that is no Gymnasium or PettingZoo env need not have `close`."""
    if hasattr(env, "close"):
        env.close()


def all_layers(env: Any) -> list[Any]:
    """Returns the env's layers, and those of the envs that a vector env steps in this process."""
    layers = layers_of(env)
    members = own_attributes(layers[-1]).get("envs")
    if isinstance(members, list):
        layers += [layer for member in members for layer in layers_of(member)]
    return layers


@cache
def _installed_files(folder: str) -> frozenset[str]:
    """Returns what `pip install --target` has put in this folder, which may hold the user's own code too."""
    records = (record.read_text(encoding="utf-8") for record in Path(folder).glob("*.dist-info/RECORD"))
    lines = (line for record in records for line in record.splitlines())
    return frozenset(str(Path(folder, line.partition(",")[0])) for line in lines)


@cache
def is_users_module(name: str) -> bool:
    """Returns whether a module is the user's own code, and not part of Python or of an installed package."""
    if name == "__main__":
        return True
    package = name.partition(".")[0]
    if package == "reinforge" or package in sys.stdlib_module_names:
        return False
    file = own_attributes(sys.modules.get(name)).get("__file__")
    # A class that was sent here by value names a module that this process has not imported.
    if file is None:
        return name not in sys.modules
    if file.startswith(_LIBRARY_FOLDERS) or "-packages" in file:
        return False
    return not any(file in _installed_files(folder) for folder in sys.path if folder and file.startswith(folder))


def _is_part_of(layer: Any, value: Any) -> bool:
    """Returns whether the value is an object of the user's, or of the layer's own package."""
    kind = type(value)
    if isinstance(value, type) or not isinstance(getattr(value, "__dict__", None), dict):
        return False
    if kind.__module__.startswith(("gymnasium.spaces", "gymnasium.envs.registration")):
        return False
    # The objects of other libraries, such as a simulator's client, have state that is not ours to touch.
    same_package = kind.__module__.partition(".")[0] == type(layer).__module__.partition(".")[0]
    return same_package or is_users_module(kind.__module__)


def _helpers(layer: Any, holder: Any) -> Children:
    """Returns the parts of a layer that are attributes of `holder`, or in its small lists and dicts."""
    held = []
    for name, value in list(own_attributes(holder).items()):
        if type(value) not in (list, tuple, dict):
            held.append((str(name), value))
        elif len(value) <= _MOST_ITEMS:
            held += [(f"{name}[{key!r}]", item) for key, item in items_of(value)]
    return [(name, value) for name, value in held if _is_part_of(layer, value)]


def holders_in(env: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the path and the `__dict__` of each layer, and of each helper that a layer holds."""
    layers = all_layers(env)
    seen = {id(layer): layer for layer in layers}
    for number, layer in enumerate(layers):
        for path, holder in walk([(str(number), layer)], partial(_helpers, layer), _DEEPEST, seen):
            yield ".".join(path), own_attributes(holder)


def attributes_in(env: Any) -> Iterator[tuple[str, str, Any]]:
    """Yields the path, the name and the value of each attribute of the layers and of their helpers."""
    for path, own in holders_in(env):
        for name, value in list(own.items()):
            yield f"{path}.{name}", name, value
