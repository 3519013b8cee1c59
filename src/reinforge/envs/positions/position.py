"""What search needs of an env: to copy it as it is, to make a move in the copy, and to see what came of it."""

import pickle
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Self

from reinforge.core.errors import ReinforgeError, SettingsError
from reinforge.envs.positions.chance import Chance
from reinforge.envs.positions.copying import pickled
from reinforge.spaces.spec import mask_in

WITHOUT_SEARCH = "PPO needs no search, and with `self_play` it learns games."


class Unsearchable(SettingsError):
    """Search cannot play in this env, or would know more than a player does."""

    def __init__(self, problem: str) -> None:
        super().__init__(f"env: {problem}")

    def __reduce__(self) -> tuple[Any, ...]:
        return SettingsError, self.args


class Position(ABC):
    """An env in which one agent must act, or whose episode has just ended.

    The one that an adapter gives holds the real env. It is only ever copied, and is good until the adapter's next step.
    """

    seats = 1
    """The number of agents."""
    mover = 0
    """The seat of the agent that acts next."""
    rewards: Sequence[float] = ()
    """What the last move has earned each seat."""
    terminated = False
    truncated = False
    drew = False
    """Whether the last move depended on chance."""
    size = 0
    """The number of objects that were copied to make it, which tells how slow that is."""
    is_known_fair = False
    """Whether it is known without a trial that the mover sees all that matters, and that copies are exact."""

    @property
    def is_over(self) -> bool:
        return self.terminated or self.truncated

    @abstractmethod
    def seen(self) -> tuple[Any, Any]:
        """Returns the mover's observation and info."""

    @abstractmethod
    def copy(self, chance: Chance) -> Self:
        """Returns a position that may be changed, and that draws its random numbers from `chance`."""

    @abstractmethod
    def move(self, action: Any, chance: Chance) -> None:
        """Takes the mover's action in this copy."""

    @abstractmethod
    def restart(self, chance: Chance) -> None:
        """Starts a new episode in this copy."""

    def legal_actions(self) -> list[int] | None:
        """Returns the mover's choices, if that is quicker than reading its observation."""
        return None

    @classmethod
    def after_each(cls, positions: Sequence[Self], actions: Sequence[Any], chance: Chance) -> list[Self]:
        """Returns the position that follows each, and leaves those as they are."""
        following = [position.copy(chance) for position in positions]
        for position, action in zip(following, actions, strict=True):
            position.move(action, chance)
        return following

    def _twin(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin


def _unpickled(kind: type[Position], content: bytes) -> Position:
    position = object.__new__(kind)
    vars(position).update(pickle.loads(content))
    return position


class EnvPosition(Position):
    """The base of positions whose state is a Python env. A subclass defines `_step` and `_reset`."""

    def __init__(self, env: Any, observation: Any, info: Any) -> None:
        self.env = env
        self._observation = observation
        self._info = info

    @abstractmethod
    def _step(self, action: Any) -> None: ...

    @abstractmethod
    def _reset(self) -> None: ...

    def seen(self) -> tuple[Any, Any]:
        return self._observation, self._info

    def _uncopyable(self, error: Exception) -> Unsearchable:
        return Unsearchable(
            f"search needs copies of the env, but making one raised {type(error).__name__}: {error}. Give the env a "
            f"method `clone()` that returns a copy in the same state. {WITHOUT_SEARCH}"
        )

    def copy(self, chance: Chance) -> Self:
        twin = self._twin()
        memo: dict[int, Any] = {}
        try:
            twin.env = chance.copier(self.env, memo)
            # The env may change these in place. The rest of an info does not matter, and may be hard to copy.
            twin._observation = chance.copier(self._observation, memo)
            mask = mask_in(self._info)
            twin._info = None if mask is None else {"action_mask": chance.copier(mask, memo)}
        except ReinforgeError:
            raise
        except Exception as error:
            raise self._uncopyable(error) from error
        twin.size = len(memo)
        return twin

    def move(self, action: Any, chance: Chance) -> None:
        before = chance.mark()
        self._step(action)
        self.drew = chance.mark() != before

    def restart(self, chance: Chance) -> None:
        self.terminated = self.truncated = False
        with chance.instead_of_entropy():
            self._reset()
        chance.copier.take_over_generators(self.env)

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker sends its envs to the process that searches."""
        try:
            return _unpickled, (type(self), pickled(vars(self)))
        except Exception as error:
            raise Unsearchable(
                f"workers must send their envs to the search, but pickling one raised {type(error).__name__}: {error}. "
                "Set workers=0."
            ) from error
