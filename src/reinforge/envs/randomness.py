"""Seeds the random generators that `reset(seed=...)` does not reach: an env's own, and the global ones."""

import _random
import ctypes
import random
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from reinforge.core.python_state import generator_state, is_generator, set_generator_state
from reinforge.core.seeding import derive_seed
from reinforge.core.torch_generators import OwnTorchStates
from reinforge.envs.iterators import CountedIterator, is_over_data
from reinforge.envs.layers import attributes_in, holders_in


def seed_globals(seed: int) -> None:
    """Seeds the global generators of Python and NumPy."""
    random.seed(seed)
    np.random.seed(seed)


def seed_own_generators(env: Any, seed: int) -> None:
    """Seeds the generators that the env holds. One that its constructor seeded would be the same in every copy."""
    for path, _, generator in attributes_in(env):
        if not is_generator(generator):
            continue
        own_seed = derive_seed(seed, path.partition(".")[2])
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(own_seed).state
        elif hasattr(generator, "manual_seed"):
            generator.manual_seed(own_seed)
        else:
            generator.seed(own_seed)


def has_state(value: Any) -> bool:
    """Returns whether `state_of` and `set_state` take this value."""
    return is_generator(value) or isinstance(value, CountedIterator)


def state_of(source: Any) -> Any:
    """Returns the state of a generator or a counted iterator, in a form that needs no PyTorch to be read."""
    if isinstance(source, CountedIterator):
        return source.count
    state = generator_state(source)
    return state.numpy() if hasattr(state, "numpy") else state


def set_state(source: Any, state: Any) -> None:
    """Undoes `state_of`."""
    if isinstance(source, CountedIterator):
        source.move_to(state)
    else:
        set_generator_state(source, state)


class OwnGenerators:
    """An env's iterators, and its generators besides `np_random`. Replaying an episode starts from earlier states."""

    def __init__(self, env: Any) -> None:
        self._places = {
            f"{path}.{name}": (holder, name)
            for path, holder in holders_in(env)
            for name, value in holder.items()
            if (has_state(value) or is_over_data(value)) and name != "_np_random"
        }

    def _present(self) -> dict[str, Any]:
        """Returns the generators and iterators by their paths. The env may have put something new in a place."""
        for holder, name in self._places.values():
            if is_over_data(holder.get(name)):
                holder[name] = CountedIterator(holder[name])
        return {path: holder[name] for path, (holder, name) in self._places.items() if has_state(holder.get(name))}

    def states(self) -> dict[str, Any]:
        """Returns the states before a reset."""
        if not self._places:
            return {}
        present = self._present()
        for source in present.values():
            if isinstance(source, CountedIterator):
                source.mark()
        return {path: state_of(source) for path, source in present.items()}

    def set_states(self, states: Mapping[str, Any]) -> None:
        """Undoes `states`, for the generators and iterators that the env still has."""
        for path, source in self._present().items():
            if path in states:
                set_state(source, states[path])


def _memory_of(generator: random.Random) -> memoryview:
    """Returns the bytes in which the generator keeps its Mersenne Twister. The caller must keep the generator alive.

    `getstate` and `setstate` convert 625 numbers each, which takes longer than a step of a simple env.
    """
    header = object.__basicsize__
    size = _random.Random.__basicsize__ - header
    return memoryview((ctypes.c_ubyte * size).from_address(id(generator) + header)).cast("B")


PYTHONS_GENERATOR: Any = random.random.__self__  # type: ignore[attr-defined]
PYTHONS_MEMORY = _memory_of(PYTHONS_GENERATOR)


class OwnRandomness:
    """Gives one env global generators of its own, so that its episode does not depend on what other envs draw."""

    def __init__(self, env: Any, seed: int) -> None:
        seed_own_generators(env, seed)
        self._of_numpy: np.random.BitGenerator = np.random.MT19937(seed)
        seeded = random.Random(seed)
        self._of_python = _memory_of(seeded).tobytes(), None
        self._of_torch = OwnTorchStates(seed)

    def _exchange(self) -> None:
        """Swaps NumPy's and Python's generators that are held here with the global ones."""
        of_numpy = np.random.get_bit_generator()  # type: ignore[attr-defined]
        np.random.set_bit_generator(self._of_numpy)  # type: ignore[attr-defined]
        self._of_numpy = of_numpy
        of_python = PYTHONS_MEMORY.tobytes(), PYTHONS_GENERATOR.gauss_next
        PYTHONS_MEMORY[:], PYTHONS_GENERATOR.gauss_next = self._of_python
        self._of_python = of_python

    def call(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """Calls the function with the env's generators in the place of the global ones."""
        self._exchange()
        self._of_torch.install()
        try:
            return function(*arguments, **keywords)
        finally:
            self._of_torch.withdraw()
            self._exchange()
