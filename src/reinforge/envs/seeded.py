"""Makes an episode depend on the seed of its reset alone, and finds out whether an env lets it."""

import copy
import pickle
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym

from reinforge.envs.randomness import OwnRandomness

_MOST_KEPT_STEPS = 1000
_STEPS_OF_SECOND_REPLAY = 20


class SeededCalls:
    """Calls an env's `reset` and `step` with generators of the episode's own, and keeps the first episode.

    `outcome` picks what a replay must repeat from a result. Infos may hold the time, and are left out. Only the first
    env of a batch is ever replayed, so the others do without `keeps_episode`.
    """

    def __init__(
        self,
        env: Any,
        reset: Callable[..., Any],
        step: Callable[[Any], Any],
        outcome: Callable[[Any], Any],
        keeps_episode: bool,
    ) -> None:
        self._env = env
        self._reset = reset
        self._step = step
        self._outcome = outcome
        self._first_seed = 0
        self._actions: list[Any] = []
        self._checksums: list[int] = []
        self._keeps_episode = keeps_episode
        self._is_in_first_episode = keeps_episode

    def reset(self, seed: int) -> Any:
        """Starts an episode whose generators all follow from the seed."""
        self._randomness = OwnRandomness(self._env, seed)
        result = self._randomness.call(self._reset, seed=seed)
        self._is_in_first_episode = self._keeps_episode and not self._actions
        if self._is_in_first_episode:
            self._first_seed = seed
            self._checksums = [self._checksum(result)]
        return result

    def step(self, action: Any) -> Any:
        if not self._is_in_first_episode or len(self._actions) == _MOST_KEPT_STEPS:
            return self._randomness.call(self._step, action)
        self._actions.append(copy.deepcopy(action))
        result = self._randomness.call(self._step, action)
        self._checksums.append(self._checksum(result))
        return result

    def _checksum(self, result: Any) -> int:
        try:
            return zlib.crc32(pickle.dumps(self._outcome(result)))
        except (TypeError, pickle.PicklingError):  # The adapter says what is wrong with such a result.
            return 0

    def _repeats(self, actions: Sequence[Any]) -> bool:
        if self._checksum(self.reset(self._first_seed)) != self._checksums[0]:
            return False
        checksums = (self._checksum(self.step(copy.deepcopy(action))) for action in actions)
        return all(now == before for now, before in zip(checksums, self._checksums[1:], strict=False))

    def remembers_episodes(self) -> bool:
        """Plays the first episode again, and returns whether it went differently. That ends the episode in progress."""
        if not self._actions:
            return False
        # An env that goes round its data may just have come back to the start.
        return not (self._repeats(self._actions) and self._repeats(self._actions[:_STEPS_OF_SECOND_REPLAY]))


class SeededWhole(gym.Wrapper[Any, Any, Any, Any]):
    """A Gymnasium env whose every reset has a seed, which reaches all generators that the env draws from."""

    def __init__(self, env: Any, keeps_episode: bool = True) -> None:
        super().__init__(env)
        self.calls = SeededCalls(env, env.reset, env.step, lambda result: result[:-1], keeps_episode)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        assert seed is not None
        return self.calls.reset(seed)

    def step(self, action: Any) -> Any:
        return self.calls.step(action)


def seed_whole(game: Any, keeps_episode: bool) -> SeededCalls:
    """Makes the seed of a `Game`'s reset reach all generators that it draws from. It changes the game in place."""
    calls = SeededCalls(
        game.env, game.reset, game.step, lambda turn: (turn.observations, turn.rewards, turn.over), keeps_episode
    )
    game.reset = calls.reset
    game.step = calls.step
    return calls
