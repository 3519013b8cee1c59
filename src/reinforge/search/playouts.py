"""Plays an episode to its end at random."""

import random
from operator import add

from reinforge.envs.positions import Position
from reinforge.search.sandbox import Sandbox

_LONGEST = 500


def play_out(sandbox: Sandbox, position: Position) -> list[float]:
    """Plays on in a copy, and returns what each seat earns. Python's global generator is the sandbox's own here."""
    sight = sandbox.sight
    returns = [0.0] * position.seats
    for _ in range(_LONGEST):
        if position.is_over:
            break
        position.move(sight.actions[random.choice(sight.legal(position))], sandbox.chance)
        if any(position.rewards):
            returns = list(map(add, returns, position.rewards))
    return returns
