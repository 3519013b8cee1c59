"""Finds the layers of a wrapped env, and the Python objects that they hold."""

import sys
import sysconfig
from collections.abc import Iterator
from functools import cache
from typing import Any

_DEEPEST = 3
_MOST_ITEMS = 64
_INNER = "env", "aec_env"
_LIBRARY_FOLDERS = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


def layers_of(env: Any) -> list[Any]:
    """Returns the env's wrappers, outermost first, and then the env itself."""
    layers = [env]
    while True:
        own = getattr(layers[-1], "__dict__", {})
        inner = [own[name] for name in _INNER if hasattr(own.get(name), "step")]
        if not inner or any(inner[0] is layer for layer in layers):
            return layers
        layers.append(inner[0])


def all_layers(env: Any) -> list[Any]:
    """Also returns the layers of the envs that a vector env steps in this process."""
    layers = layers_of(env)
    members = getattr(layers[-1], "__dict__", {}).get("envs")
    if isinstance(members, list):
        layers += [layer for member in members for layer in layers_of(member)]
    return layers


@cache
def is_users_module(name: str) -> bool:
    """Returns whether a module is the user's own code, and not part of Python or of an installed package."""
    if name == "__main__":
        return True
    package = name.partition(".")[0]
    if package == "reinforge" or package in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    # A class that was sent here by value names a module that this process has not imported.
    if file is None:
        return name not in sys.modules
    return not file.startswith(_LIBRARY_FOLDERS) and "-packages" not in file


def _is_part_of(layer: Any, value: Any) -> bool:
    """The objects of other libraries, such as a simulator's client, have state that is not ours to touch."""
    kind = type(value)
    if isinstance(value, type) or not isinstance(getattr(value, "__dict__", None), dict):
        return False
    if kind.__module__.startswith(("gymnasium.spaces", "gymnasium.envs.registration")):
        return False
    same_package = kind.__module__.partition(".")[0] == type(layer).__module__.partition(".")[0]
    return same_package or is_users_module(kind.__module__)


def _with_items(name: str, value: Any) -> list[tuple[str, Any]]:
    """Returns the items of a small list or dict, such as an env's stations, or else the value itself."""
    if type(value) not in (list, tuple, dict):
        return [(name, value)]
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return [(f"{name}[{key!r}]", item) for key, item in items] if len(value) <= _MOST_ITEMS else []


def holders_in(env: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the path and the `__dict__` of each layer, and of each helper that a layer holds."""
    layers = all_layers(env)
    seen = set(map(id, layers))
    for number, layer in enumerate(layers):
        holders = [(str(number), layer, 1)]
        while holders:
            path, holder, depth = holders.pop()
            own = getattr(holder, "__dict__", {})
            yield path, own
            for name, value in list(own.items()):
                for place, part in _with_items(str(name), value) if depth < _DEEPEST else ():
                    if id(part) not in seen and _is_part_of(layer, part):
                        seen.add(id(part))
                        holders.append((f"{path}.{place}", part, depth + 1))


def attributes_in(env: Any) -> Iterator[tuple[str, str, Any]]:
    """Yields the path, the name and the value of each attribute of the layers and of their helpers."""
    for path, own in holders_in(env):
        for name, value in list(own.items()):
            yield f"{path}.{name}", name, value
