"""The stepper is a deployed policy without a state of its own. An actor or a server keeps the states."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from reinforge.core.errors import InputError
from reinforge.policy.decision import Decision
from reinforge.spaces.leaves import Array, Arrays


class Observed(NamedTuple):
    """One checked step of an agent, a batch or a team, which waits for its action."""

    columns: Arrays
    state: Arrays
    context: Any = None
    """Whatever else the stepper that read it needs in order to answer."""


class Stepped(NamedTuple):
    """The answer to one `Observed`."""

    action: Any
    """The action, as the env takes it."""
    state: Arrays
    """The state to pass with the episode's next observation."""
    leaves: Arrays
    """The action's numbers by leaf, as [agents, ...]."""
    decision: Decision | None = None
    """The numbers behind the action, if they were asked for."""


class Stepper(ABC):
    """Maps a state and an observation to an action and the next state. It never changes a state that it is given.

    A state is a dict of arrays. With `batch`, each has one row for each agent.
    """

    batch: int | None = None
    """The number of agents whose observations come together, or None for a single one."""
    needs_state = False
    """Whether it would act wrongly if every step were given the initial state."""

    @abstractmethod
    def initial_state(self) -> Arrays:
        """Returns the state at the start of an episode."""

    @abstractmethod
    def restarted(self, state: Arrays, chosen: Array) -> Arrays:
        """Returns the state in which the agents where `chosen` [agents] is true start a new episode."""

    @abstractmethod
    def checked_state(self, given: Mapping[str, Any]) -> Arrays:
        """Returns a copy of a state that the user has kept, or raises an `InputError` if it does not fit."""

    @abstractmethod
    def read(self, state: Arrays, observation: Any, reward: Any, info: Any) -> Observed:
        """Checks what the env gave, and raises an `InputError` if it does not fit the policy."""

    @abstractmethod
    def step(self, observed: Sequence[Observed], explain: bool = False) -> list[Stepped]:
        """Answers the steps of unrelated episodes in one pass. With `explain`, each answer has its `decision`."""

    def at_temperature(self, temperature: float) -> "Stepper":
        """Returns a stepper that takes the same states, and samples at this temperature, which is above 0."""
        raise InputError("temperature: is fixed for an actor that searches.")

    def in_env(self, env: Any) -> "Stepper":
        """Returns the stepper for an observation that this env has just given. Only search looks at the env."""
        return self

    def act(self, state: Arrays, observation: Any, reward: Any, info: Any) -> tuple[Any, Arrays]:
        """Reads and answers one step, and returns only the action and the next state."""
        (stepped,) = self.step([self.read(state, observation, reward, info)])
        return stepped.action, stepped.state
