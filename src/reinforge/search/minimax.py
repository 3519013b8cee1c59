"""Looks a fixed number of moves ahead, and counts the rewards on the way. Each player does what is best for itself."""

import random
from collections.abc import Sequence
from typing import Any

from reinforge.envs.positions import Position
from reinforge.search.sandbox import Sandbox

# Of two wins it takes the nearer, and it puts off a loss.
_DISCOUNT = 0.999
_SAMPLES_OF_CHANCE = 8
_MOST_KNOWN = 100_000


class Minimax:
    """Chooses at random among the best actions. A move that depends on chance counts with the mean of a few tries."""

    default_effort = 4

    def __init__(self, sandbox: Sandbox, depth: int) -> None:
        self._sandbox = sandbox
        self._depth = depth
        self._known: dict[Any, list[float]] = {}
        self._is_exact = True

    def __call__(self, roots: Sequence[Position]) -> list[int]:
        return [self._choose(root) for root in roots]

    def _choose(self, root: Position) -> int:
        # Only exact values are kept, so that a choice does not depend on the searches before it.
        if not self._is_exact or len(self._known) > _MOST_KNOWN:
            self._known.clear()
            self._is_exact = True
        legal = self._sandbox.sight.legal(root)
        worth = {index: self._after(root, index, self._depth)[root.mover] for index in legal}
        best = max(worth.values())
        return random.choice([index for index in legal if worth[index] == best])

    def _value(self, position: Position, depth: int) -> list[float]:
        """Returns what each seat earns in this many moves."""
        if position.is_over or not depth:
            return [0.0] * position.seats
        key = depth, self._sandbox.sight.key(position)
        if key not in self._known:
            options = [self._after(position, index, depth) for index in self._sandbox.sight.legal(position)]
            self._known[key] = max(options, key=lambda values: values[position.mover])
        return self._known[key]

    def _after(self, position: Position, index: int, depth: int) -> list[float]:
        tries = []
        for _ in range(_SAMPLES_OF_CHANCE):
            following = position.copy(self._sandbox.chance)
            following.move(self._sandbox.sight.actions[index], self._sandbox.chance)
            self._is_exact &= not (following.drew or following.truncated)
            later = self._value(following, depth - 1)
            tries.append([now + _DISCOUNT * value for now, value in zip(following.rewards, later, strict=True)])
            if not following.drew:
                return tries[-1]
        return [sum(of_seat) / len(tries) for of_seat in zip(*tries, strict=True)]
