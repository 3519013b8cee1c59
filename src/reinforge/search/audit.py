"""Tries an env before search plays in it, and refuses one in which search would be wrong or would cheat."""

from collections import Counter
from collections.abc import Iterator
from itertools import count
from typing import Any

import numpy as np

from reinforge.core.errors import ReinforgeError
from reinforge.envs.positions import Chance, Position, Unsearchable
from reinforge.envs.positions.chance import WORDS
from reinforge.envs.positions.position import WITHOUT_SEARCH
from reinforge.search.sight import Sight
from reinforge.spaces.leaves import Array

_MOST_MOVES = 3000
_MOST_EPISODES = 40
_LONGEST = 200
_TWINS_AT_RESET = 12
_TRIES_FOR_EACH_SIGHT = 12
_MOVES_APART = 1000

_NOT_EXACT = (
    "two copies of the env played differently, with the same actions and random numbers. They seem to share state, "
    "such as a global variable or a list that `clone` does not copy, or to draw from a generator that the env does not "
    "keep. Keep all that changes in the env's own attributes."
)
_HIDDEN = (
    "what happens next depends on something that the observation lacks: two states looked the same to the mover, and "
    "went differently with the same actions and random numbers. Search would know more than the player. Put that "
    "state into the observation, or draw what is hidden only at the moment that it shows."
)


class Audit:
    """Plays at random in copies of an env. Each move has its own seed, which chooses its action and its chance."""

    def __init__(self, sight: Sight, chance: Chance) -> None:
        self._sight = sight
        self._chance = chance
        self._moves = 0
        self._first_seen: dict[Any, Position] = {}
        self._tries: Counter[Any] = Counter()

    def run(self, position: Position) -> None:
        """Raises unless copies are exact and independent, and the mover sees all that matters."""
        if position.is_known_fair:
            return
        for episode in range(3):
            self._refuse_inexact_copies(self._restarted(position, episode * _MOVES_APART), episode * _MOVES_APART)
        self._moves = 0
        for episode in range(_MOST_EPISODES):
            if self._moves < _MOST_MOVES:
                self._look_for_hidden_state(position, episode * _MOVES_APART)

    def _restarted(self, position: Position, seed: int, changed: int | None = None) -> Position:
        position = position.copy(self._chance)
        self._chance.seed(seed, changed)
        position.restart(self._chance)
        return position

    def _move(self, position: Position, seed: int, changed: int | None = None) -> None:
        legal = self._sight.legal(position)
        action = self._sight.actions[legal[np.random.default_rng([seed, 0, 1]).integers(len(legal))]]
        self._chance.seed(seed, changed)
        position.move(action, self._chance)
        self._moves += 1

    def _future(self, position: Position, seed: int, copies: bool = False) -> Iterator[Array]:
        """Yields what each move earns and shows, until the episode terminates or just before it is truncated."""
        position = position.copy(self._chance)
        for own_seed in range(seed + 1, seed + _LONGEST):
            if copies:
                position = position.copy(self._chance)
            self._move(position, own_seed)
            if position.truncated:
                return
            yield np.concatenate([position.rewards, self._sight.numbers(position)])
            if position.terminated:
                return

    def _refuse_inexact_copies(self, start: Position, seed: int) -> None:
        in_one_copy = [outcome.tobytes() for outcome in self._future(start, seed)]
        try:
            in_many = [outcome.tobytes() for outcome in self._future(start, seed, copies=True)]
        except ReinforgeError:
            raise
        except Exception as error:  # What the first copy did may have made these moves impossible.
            raise Unsearchable(f"{_NOT_EXACT} {WITHOUT_SEARCH}") from error
        if in_one_copy != in_many:
            raise Unsearchable(f"{_NOT_EXACT} {WITHOUT_SEARCH}")

    def _look_for_hidden_state(self, anywhere: Position, seed: int) -> None:
        """Plays an episode, and notes each position.

        Two that look alike may never turn up by themselves. So wherever the env draws random numbers, a twin draws the
        same ones but for a single one.
        """
        position = self._restarted(anywhere, seed)
        changes = self._changes(seed, _TWINS_AT_RESET)
        self._note(position, seed)
        for changed in changes:
            self._follow(self._restarted(anywhere, seed, changed), seed)
        for own_seed in range(seed + 1, seed + _LONGEST):
            if position.is_over or self._moves >= _MOST_MOVES:
                return
            twin = position.copy(self._chance)
            self._move(position, own_seed)
            changes = self._changes(own_seed, 1)
            self._note(position, own_seed)
            for changed in changes:
                self._move(twin, own_seed, changed)
                self._follow(twin, own_seed)

    def _changes(self, seed: int, twins: int) -> list[int]:
        """Returns for each twin which of the random numbers just drawn it gets anew, as `Chance.seed` takes it."""
        drawn = self._chance.words_drawn
        if not drawn:
            return []
        words = np.random.default_rng(seed).integers(drawn, size=twins).tolist()
        return [word + twin * WORDS for twin, word in enumerate(words)]

    def _follow(self, twin: Position, seed: int) -> None:
        """Notes a twin for one round, as a card that the first player sees may be hidden from the next."""
        for turn in count():
            self._note(twin, seed + turn)
            if twin.is_over or turn == twin.seats - 1:
                return
            self._move(twin, seed + turn + 1)

    def _note(self, position: Position, seed: int) -> None:
        if position.is_over:
            return
        key = self._sight.key(position)
        if key not in self._first_seen:
            self._first_seen[key] = position.copy(self._chance)
        elif self._tries[key] < _TRIES_FOR_EACH_SIGHT:
            self._tries[key] += 1
            self._compare(self._first_seen[key], position, seed + self._tries[key] * _MOVES_APART**2)

    def _compare(self, first: Position, second: Position, seed: int) -> None:
        for ours, theirs in zip(self._future(first, seed), self._future(second, seed), strict=False):
            if np.array_equal(ours, theirs):
                continue
            # An observation in float32 may lack the last digits of the state, which would only grow from here.
            if ours.shape == theirs.shape and np.allclose(ours, theirs, rtol=1e-4, atol=1e-6):
                return
            raise Unsearchable(f"{_HIDDEN} {WITHOUT_SEARCH}")
