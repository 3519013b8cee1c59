"""Walks, reads and sets the Python objects that a user's code holds. Each caller has its own rules for what it finds.

Env workers import this module, so it must not import PyTorch.
"""

import math
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import cloudpickle
import numpy as np

Children = Iterable[tuple[Any, Any]]
"""The objects that another holds, each after its name, key or index there."""


def items_of(container: Any) -> Children:
    """Returns the children of a dict, or of any other iterable."""
    if isinstance(container, dict):
        return container.items()
    return enumerate(container)


def own_attributes(value: Any) -> dict[str, Any]:
    """Returns an object's `__dict__` itself, or an empty dict if it has none."""
    return getattr(value, "__dict__", {})


def walk(
    roots: Children,
    children_of: Callable[[Any], Children],
    deepest: float = math.inf,
    seen: dict[int, Any] | None = None,
) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Yields the roots and each object that they lead to, once, with its path of at most `deepest` names.

    Children whose ids are in `seen` are left out, and all others are added to it. The order is depth first, from the
    last child. It decides the path of an object that is held twice, and such paths are stored and seed generators.
    """
    seen = {} if seen is None else seen
    waiting: list[tuple[tuple[Any, ...], Any]] = [((name,), root) for name, root in roots]
    seen.update({id(root): root for _, root in waiting})
    while waiting:
        path, value = waiting.pop()
        yield path, value
        if len(path) >= deepest:
            continue
        for name, child in children_of(value):
            if id(child) not in seen:
                seen[id(child)] = child
                waiting.append(((*path, name), child))


def refill(container: dict[Any, Any] | list[Any] | deque[Any], content: Any) -> None:
    """Replaces a container's content in place, so that whatever refers to it sees the change."""
    container.clear()
    if isinstance(container, dict):
        container.update(content)
    else:
        container.extend(content)


def pickled(value: Any) -> bytes | None:
    """Returns the value's pickle, or None if it has none, as with an open file or a connection."""
    # Pickling a user's object can raise anything.
    with suppress(Exception):
        return bytes(cloudpickle.dumps(value))
    return None


def is_generator(value: Any) -> bool:
    """Returns whether the value is a random generator of Python, NumPy or PyTorch that can be seeded."""
    # If nobody has imported PyTorch, nothing holds one of its generators.
    of_torch = getattr(sys.modules.get("torch"), "Generator", random.Random)
    is_seedable = not isinstance(value, random.SystemRandom)
    return is_seedable and isinstance(value, (np.random.Generator, np.random.RandomState, random.Random, of_torch))


def generator_state(generator: Any) -> Any:
    """Returns a random generator's state: a dict for NumPy's, a tuple for Python's and a tensor for PyTorch's."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    if isinstance(generator, random.Random):
        return generator.getstate()
    return generator.get_state()


def set_generator_state(generator: Any, state: Any) -> None:
    """Undoes `generator_state`. Lists may stand for its tuples, and an array for its tensor."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    elif isinstance(generator, random.Random):
        version, words, gauss = state
        generator.setstate((version, tuple(words), gauss))
    else:
        generator.set_state(sys.modules["torch"].asarray(state, device="cpu", copy=True))
