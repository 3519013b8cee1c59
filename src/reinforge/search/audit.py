"""Tries an env before search plays in it, and refuses one in which search would be wrong or would cheat."""

import logging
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

logger = logging.getLogger("reinforge")

_MOST_MOVES = 3000
_MOST_EPISODES = 40
_LONGEST = 200
_TWINS_AT_RESET = 12
_TRIES_FOR_EACH_SIGHT = 12
_MOVES_APART = 1000
# Copying this many objects counts as one move.
_OBJECTS_FOR_A_MOVE = 100
_MOST_COPIES_IN_A_ROW = 30
_LARGE_COPY = 2000

_UNREPEATABLE = (
    "its reset draws from a generator that search cannot steer, so it cannot be tried for hidden state. Make a new "
    "generator only if `seed` is not None."
)
_NO_SEAT = (
    "one network plays all seats, but two agents saw the same observation in states that went differently for them. "
    "Put the agent's number into its observation, or show the game from its own side."
)
_NOT_EXACT = (
    "copies of the env played differently, with the same actions and random numbers. They seem to share state, such as "
    "a global variable or a list that `clone` does not copy, to lose some, or to draw from a generator that the env "
    "does not keep. Keep all that changes in the env's own attributes."
)
_HIDDEN = (
    "what happens next depends on something that the observation lacks: two states looked the same to the mover, and "
    "went differently with the same actions and random numbers. Search would know more than the player. Put that "
    "state into the observation, or draw what is hidden only at the moment that it shows."
)


class Audit:
    """Plays at random in copies of an env. Each move has its own seed, which chooses its action and its chance."""

    def __init__(self, sight: Sight, chance: Chance, knows_seat: bool) -> None:
        self._knows_seat = knows_seat
        self._sight = sight
        self._chance = chance
        self._moves = 0
        """The effort so far, in which a large copy counts as many moves."""
        self._first_seen: dict[Any, Position] = {}
        self._tries: Counter[Any] = Counter()

    def run(self, position: Position) -> None:
        """Raises unless copies are exact and independent, and the mover sees all that matters."""
        if position.is_known_fair:
            return
        size = self._copy(position).size
        if size > _LARGE_COPY:
            logger.info(f"Search is slow, as each copy of the env has {size:,} objects. A `clone` could share some.")
        for episode in range(3):
            if self._moves < _MOST_MOVES:
                self._refuse_inexact_copies(position, episode * _MOVES_APART)
        self._moves = 0
        for episode in range(_MOST_EPISODES):
            if self._moves < _MOST_MOVES:
                self._look_for_hidden_state(position, episode * _MOVES_APART)

    def _copy(self, position: Position) -> Position:
        twin = position.copy(self._chance)
        self._moves += twin.size // _OBJECTS_FOR_A_MOVE
        return twin

    def _restarted(self, position: Position, seed: int, changed: int | None = None) -> Position:
        position = self._copy(position)
        self._chance.seed(seed, changed)
        position.restart(self._chance)
        return position

    def _move(self, position: Position, seed: int, changed: int | None = None) -> None:
        legal = self._sight.legal(position)
        action = self._sight.actions[legal[np.random.default_rng([seed, 0, 1]).integers(len(legal))]]
        self._chance.seed(seed, changed)
        position.move(action, self._chance)
        self._moves += 1

    def _future(self, position: Position, seed: int, copies: int = 0) -> Iterator[Array]:
        """Plays on in this position, and in a new copy at each of the first `copies` moves.

        It yields what each move earns and shows, with the seats counted from the first mover on. It ends with a
        termination, or just before a truncation.
        """
        first = position.mover
        for moves in range(_LONGEST):
            if moves < copies:
                position = self._copy(position)
            self._move(position, seed + moves + 1)
            if position.truncated:
                return
            rewards = np.roll(position.rewards, -first)
            if position.terminated:
                yield rewards
                return
            yield np.concatenate([rewards, [(position.mover - first) % position.seats], self._sight.numbers(position)])

    def _refuse_inexact_copies(self, anywhere: Position, seed: int) -> None:
        """Plays an episode without any copy after its reset, and then twice in copies of one start."""
        original = self._restarted(anywhere, seed)
        look = self._sight.key(original)
        expected = [outcome.tobytes() for outcome in self._future(original, seed)]
        start = self._restarted(anywhere, seed)
        if self._sight.key(start) != look:
            raise Unsearchable(f"{_UNREPEATABLE} {WITHOUT_SEARCH}")
        for copies in (_MOST_COPIES_IN_A_ROW, 1):
            try:
                found = [outcome.tobytes() for outcome in self._future(start, seed, copies)]
            except ReinforgeError:
                raise
            except Exception as error:  # What another copy did may have made these moves impossible.
                raise Unsearchable(f"{_NOT_EXACT} {WITHOUT_SEARCH}") from error
            if found != expected:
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
            twin = self._copy(position)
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
        key = position.mover if self._knows_seat else 0, self._sight.numbers(position).tobytes()
        if key not in self._first_seen:
            self._first_seen[key] = self._copy(position)
        elif self._tries[key] < _TRIES_FOR_EACH_SIGHT:
            self._tries[key] += 1
            self._compare(self._first_seen[key], position, seed + self._tries[key] * _MOVES_APART**2)

    def _compare(self, first: Position, second: Position, seed: int) -> None:
        for ours, theirs in zip(self._future(first, seed, 1), self._future(second, seed, 1), strict=False):
            if np.array_equal(ours, theirs):
                continue
            # An observation in float32 may lack the last digits of the state, which would only grow from here.
            if ours.shape == theirs.shape and np.allclose(ours, theirs, rtol=1e-4, atol=1e-6):
                return
            raise Unsearchable(f"{_HIDDEN if first.mover == second.mover else _NO_SEAT} {WITHOUT_SEARCH}")
