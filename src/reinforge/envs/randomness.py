"""Seeds the random generators that `reset(seed=...)` does not reach: an env's own, and the global ones."""

import random
import sys
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from reinforge.core.seeding import derive_seed
from reinforge.envs.layers import attributes_in


def seed_globals(seed: int) -> None:
    """Seeds the global generators of Python and NumPy."""
    random.seed(seed)
    np.random.seed(seed)


def is_generator(value: Any) -> bool:
    # Workers start without PyTorch. If nobody has imported it, no env holds one of its generators.
    of_torch = getattr(sys.modules.get("torch"), "Generator", random.Random)
    return isinstance(value, (np.random.Generator, np.random.RandomState, random.Random, of_torch))


def seed_own_generators(env: Any, seed: int) -> None:
    """Seeds the generators that the env holds. One that its constructor seeded would be the same in every copy."""
    for path, holder, name in attributes_in(env):
        generator = holder[name]
        if not is_generator(generator):
            continue
        own_seed = derive_seed(seed, path.partition(".")[2])
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(own_seed).state
        elif hasattr(generator, "manual_seed"):
            generator.manual_seed(own_seed)
        else:
            generator.seed(own_seed)


class OwnRandomness:
    """Gives one env global generators of its own, so that its episode does not depend on what other envs draw."""

    def __init__(self, env: Any, seed: int) -> None:
        seed_own_generators(env, seed)
        self._torch: Any = sys.modules.get("torch")
        self._of_numpy = np.random.MT19937(seed)
        self._of_python = random.Random(seed).getstate()
        self._of_torch = self._torch and self._torch.Generator().manual_seed(seed).get_state()

    def call(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """Calls the function with the env's generators installed. It is meant for a process that only plays."""
        others = np.random.get_bit_generator()  # type: ignore[attr-defined]
        np.random.set_bit_generator(self._of_numpy)  # type: ignore[attr-defined]
        random.setstate(self._of_python)
        if self._torch:
            self._torch.default_generator.set_state(self._of_torch)
        result = function(*arguments, **keywords)
        np.random.set_bit_generator(others)  # type: ignore[attr-defined]
        self._of_python = random.getstate()
        if self._torch:
            self._of_torch = self._torch.default_generator.get_state()
        return result


class SeededWhole(gym.Wrapper[Any, Any, Any, Any]):
    """Makes an episode depend on the seed of its reset alone, whichever generators the env draws from."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        assert seed is not None
        self._randomness = OwnRandomness(self.env, seed)
        return self._randomness.call(self.env.reset, seed=seed)

    def step(self, action: Any) -> Any:
        return self._randomness.call(self.env.step, action)
