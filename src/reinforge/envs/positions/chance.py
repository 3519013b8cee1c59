"""The random numbers of search. Its copies of an env draw from these, so they cannot know what the env will draw."""

import ctypes
import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

import numpy as np
from gymnasium.utils import seeding

from reinforge.core.torch_generators import torch_generators
from reinforge.envs.positions.copying import Copier
from reinforge.envs.randomness import PYTHONS_GENERATOR, PYTHONS_MEMORY, OwnRandomness

Result = TypeVar("Result")

WORDS = 624
"""The number of 32-bit words that a Mersenne Twister holds. Each gives one of its next outputs."""

_NUMPYS_GENERATOR = np.random.random.__self__  # type: ignore[attr-defined]


def _unless_unseeded(original: Callable[..., Any], result: Any, thread: int, *arguments: Any, **keywords: Any) -> Any:
    has_seed = any(given is not None for given in (*arguments, *keywords.values()))
    if has_seed or threading.get_ident() != thread:
        return original(*arguments, **keywords)
    return result


class Chance:
    """Has generators of its own, which inside `call` also take the place of the global ones."""

    def __init__(self) -> None:
        self._globals = OwnRandomness(None, 0)
        self._bits = self._globals.call(np.random.get_bit_generator)  # type: ignore[attr-defined]
        self.generator = np.random.Generator(self._bits)
        # The words and the place among them. Asking NumPy for those takes longer than a step of a simple env.
        self._memory = memoryview((ctypes.c_uint32 * (WORDS + 1)).from_address(self._bits.ctypes.state_address))
        self._torch = getattr(sys.modules.get("torch"), "default_generator", None)
        self.copier = Copier(self._stand_in, self.generator)

    def __reduce__(self) -> tuple[Any, ...]:
        """It keeps nothing from one call to the next."""
        return Chance, ()

    def _stand_in(self, generator: Any) -> Any:
        if isinstance(generator, np.random.Generator):
            return self.generator
        if isinstance(generator, np.random.RandomState):
            return _NUMPYS_GENERATOR
        if isinstance(generator, random.Random):
            return PYTHONS_GENERATOR
        return self._torch

    def call(self, seed: int, function: Callable[..., Result], *arguments: Any) -> Result:
        """Calls a function that copies and steps positions. The other methods work only in there."""

        def seeded() -> Result:
            self.seed(seed)
            return function(*arguments)

        try:
            result: Result = self._globals.call(seeded)
        finally:
            self.copier.forget()
        return result

    def seed(self, seed: int, changed: int | None = None) -> None:
        """Starts the generators anew. With `changed`, only that one of their first `WORDS` outputs is another."""
        # Python's generator gets other words than NumPy's, or an env that uses both would see them agree.
        words = np.random.default_rng(seed).integers(2**32, size=(2, WORDS), dtype=np.uint32)
        if changed is not None:
            words[:, changed % WORDS] = np.random.default_rng([seed, changed]).integers(2**32, size=2)
        np.random.set_state(("MT19937", words[0], 0, 0, 0.0))
        random.setstate((3, (*words[1].tolist(), 0), None))
        for generator in torch_generators():
            generator.manual_seed(seed)

    @contextmanager
    def instead_of_entropy(self) -> Iterator[None]:
        """Inside `with`, an env that seeds itself with None goes on with these generators."""
        stand_ins: list[tuple[Any, str, Any]] = [
            (np.random, "default_rng", self.generator),
            (np.random, "seed", None),
            (random, "seed", None),
            (seeding, "np_random", (self.generator, -1)),
        ]
        with ExitStack() as patches:
            for module, name, result in stand_ins:
                original = getattr(module, name)
                patches.callback(setattr, module, name, original)
                setattr(module, name, partial(_unless_unseeded, original, result, threading.get_ident()))
            yield

    @property
    def words_drawn(self) -> int:
        """How many outputs NumPy's generators or Python's have given since `seed`, up to `WORDS`."""
        return int(max(self._bits.state["state"]["pos"], random.getstate()[1][-1]))

    def mark(self) -> tuple[Any, ...]:
        """Returns a value that changes whenever anything is drawn."""
        # This drops the normal number that NumPy keeps from its last pair, which it would give without a trace.
        np.random.set_bit_generator(self._bits)  # type: ignore[attr-defined]
        of_torch = tuple(generator.get_state().numpy().tobytes() for generator in torch_generators())
        return self._memory.tobytes(), PYTHONS_MEMORY.tobytes(), PYTHONS_GENERATOR.gauss_next, of_torch
