"""Independent random streams from one seed."""

import random
import zlib
from typing import Any

import numpy as np
import torch


def derive_seed(seed: int, *labels: str | int) -> int:
    """A seed for the labelled purpose. It has 31 bits, which every simulator accepts."""
    key = tuple(zlib.crc32(label.encode()) if isinstance(label, str) else label for label in labels)
    return int(np.random.SeedSequence(seed, spawn_key=key).generate_state(1)[0] >> 1)


def _read_globals() -> dict[str, Any]:
    version, words, gauss = random.getstate()
    return {
        "python": [version, np.array(words), gauss],
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state().numpy(),
    }


def _write_globals(state: dict[str, Any]) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    np.random.set_state(state["numpy"])
    torch.set_rng_state(torch.tensor(state["torch"]))


class GlobalRandomness:
    """A private, seeded copy of the global generators, in force inside `with`.

    Users' envs and layers draw from those, so a run must own them to repeat, yet leave the caller's as they were.
    """

    def __init__(self, seed: int) -> None:
        self._depth = 0
        outer = _read_globals()
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        self._other = _read_globals()
        _write_globals(outer)

    def _swap(self) -> None:
        current = _read_globals()
        _write_globals(self._other)
        self._other = current

    def __enter__(self) -> None:
        if not self._depth:
            self._swap()
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._swap()

    def state_dict(self) -> dict[str, Any]:
        with self:
            return _read_globals()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        with self:
            _write_globals(state)
