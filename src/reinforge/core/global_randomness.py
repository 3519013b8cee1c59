"""Gives a run its own state of Python's, NumPy's and PyTorch's global random generators."""

import copy
import pickle
import random
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch

from reinforge.core.seeding import derive_seed
from reinforge.core.torch_generators import OwnTorchStates, torch_generators

_Generators = tuple[tuple[Any, ...], np.random.BitGenerator]


def _exchange(generators: _Generators) -> _Generators:
    """Installs these as Python's and NumPy's global generators, and returns the previous ones."""
    before = random.getstate(), np.random.get_bit_generator()  # type: ignore[attr-defined]
    random.setstate(generators[0])
    np.random.set_bit_generator(generators[1])  # type: ignore[attr-defined]
    return before


def bookmark() -> Callable[[], None]:
    """Returns a function that rewinds the global generators to their present state."""
    state = random.getstate(), copy.deepcopy(np.random.get_bit_generator())  # type: ignore[attr-defined]
    of_torch = [(generator, generator.get_state()) for generator in torch_generators()]

    def rewind() -> None:
        _exchange(state)
        for generator, earlier in of_torch:
            generator.set_state(earlier)

    return rewind


def global_fingerprint() -> bytes:
    """Returns bytes that change whenever anything draws from a global generator."""
    of_torch = [generator.get_state().numpy() for generator in torch_generators()]
    return pickle.dumps((random.getstate(), np.random.get_state(False), of_torch))


class GlobalRandomness:
    """A private, seeded copy of the global generators, which is active inside a `with` block.

    Users' envs and layers draw from the global generators. A run must control them to be reproducible, but should leave
    the caller's state unchanged.
    """

    def __init__(self, seed: int) -> None:
        self._depth = 0
        self._other: _Generators = random.Random(seed).getstate(), np.random.MT19937(seed)
        self._of_torch = OwnTorchStates(seed)

    @classmethod
    def of_run(cls, seed: int) -> Self:
        """Returns those that a run with this seed starts with, from which its policies draw their first weights."""
        return cls(derive_seed(seed, "global"))

    def __enter__(self) -> None:
        if not self._depth:
            self._other = _exchange(self._other)
        self._of_torch.install()
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._other = _exchange(self._other)
            self._of_torch.withdraw()

    def state_dict(self) -> dict[str, Any]:
        with self:
            state = {"python": random.getstate(), "numpy": np.random.get_state(False), "torch": torch.get_rng_state()}
            of_gpus = [generator.get_state() for generator in torch_generators()[1:]]
            return state | {"gpus": of_gpus} if of_gpus else state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        with self:
            version, words, gauss = state["python"]
            random.setstate((version, tuple(words), gauss))
            np.random.set_state(state["numpy"])
            # A run may resume with more GPUs than it had, or with fewer.
            for generator, saved in zip(torch_generators(), [state["torch"], *state.get("gpus", ())], strict=False):
                generator.set_state(saved)
