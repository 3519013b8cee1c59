"""Seeds the random generators that `reset(seed=...)` does not reach: an env's own, and the global ones."""

import random
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from reinforge.core.seeding import derive_seed
from reinforge.envs.layers import attributes_in, holders_in


def seed_globals(seed: int) -> None:
    """Seeds the global generators of Python and NumPy."""
    random.seed(seed)
    np.random.seed(seed)


def is_generator(value: Any) -> bool:
    # Workers start without PyTorch. If nobody has imported it, no env holds one of its generators.
    of_torch = getattr(sys.modules.get("torch"), "Generator", random.Random)
    is_seedable = not isinstance(value, random.SystemRandom)
    return is_seedable and isinstance(value, (np.random.Generator, np.random.RandomState, random.Random, of_torch))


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


def state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state().numpy()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    elif isinstance(generator, random.Random):
        generator.setstate((state[0], tuple(state[1]), state[2]))
    else:
        generator.set_state(sys.modules["torch"].tensor(state))


class OwnGenerators:
    """The generators that an env holds besides `np_random`. Replaying an episode starts from their earlier states."""

    def __init__(self, env: Any) -> None:
        self._places = {
            f"{path}.{name}": (holder, name)
            for path, holder in holders_in(env)
            for name, value in holder.items()
            if is_generator(value) and name != "_np_random"
        }

    def states(self) -> dict[str, Any]:
        return {path: state_of(holder[name]) for path, (holder, name) in self._places.items()}

    def set_states(self, states: Mapping[str, Any]) -> None:
        for path in self._places.keys() & states.keys():
            holder, name = self._places[path]
            set_state(holder[name], states[path])


class OwnRandomness:
    """Gives one env global generators of its own, so that its episode does not depend on what other envs draw."""

    def __init__(self, env: Any, seed: int) -> None:
        seed_own_generators(env, seed)
        torch: Any = sys.modules.get("torch")
        self._torch = torch and torch.default_generator
        self._of_numpy: np.random.BitGenerator = np.random.MT19937(seed)
        self._of_python = random.Random(seed).getstate()
        self._of_torch = torch and torch.Generator().manual_seed(seed).get_state()

    def _exchange(self) -> None:
        """Swaps the generators that are held here with the global ones."""
        of_numpy = np.random.get_bit_generator()  # type: ignore[attr-defined]
        np.random.set_bit_generator(self._of_numpy)  # type: ignore[attr-defined]
        self._of_numpy = of_numpy
        of_python = random.getstate()
        random.setstate(self._of_python)
        self._of_python = of_python
        if self._torch:
            of_torch = self._torch.get_state()
            self._torch.set_state(self._of_torch)
            self._of_torch = of_torch

    def call(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """Calls the function with the env's generators in the place of the global ones."""
        self._exchange()
        try:
            return function(*arguments, **keywords)
        finally:
            self._exchange()
