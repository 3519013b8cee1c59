"""The interface that every env adapter implements."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from reinforge.envs.episodes import Episode
from reinforge.envs.info import ONLY_AGENT, EnvInfo
from reinforge.envs.lasting import Kept, LastingState
from reinforge.envs.seeded import SeededCalls
from reinforge.spaces import AgentSpec, ObservationReader
from reinforge.spaces.leaves import Array, Arrays

ROUNDS_APART = 2**20
"""The first round of an iteration has the iteration's number times this."""


class Rows(NamedTuple):
    """A batch of observations and rewards, with one row for each agent, from a single agent group.

    An adapter never changes these arrays after it has returned them, and neither may the caller.
    """

    slot: Array
    """Each agent's slot: a small integer that identifies it until its trajectory ends, and is then reused."""
    columns: Arrays


class NewAgent(NamedTuple):
    """An agent that has just started a trajectory, with its slot, its env and its agent group."""

    slot: int
    env_index: int
    agent: str
    group: int


def only_agents(slots: Array, first_env: int) -> list[NewAgent]:
    """Returns the new agents of single-agent envs, each of which has its env's place in the batch as its slot."""
    return [NewAgent(slot, first_env + slot, ONLY_AGENT, 0) for slot in slots.tolist()]


class StepResult(NamedTuple):
    """The result of stepping all envs once.

    The events happened in this order: trajectories finished, episodes ended, new agents joined, and agents became ready
    to act.
    """

    ready: Sequence[Rows | None]
    """The rows of the agents that must act now, for each agent group. A group without any has None."""
    steps: int = 0
    finished: Sequence[tuple[int, Rows]] = ()
    """The final rows of the trajectories that ended, each with its agent group. They have a `terminated` column."""
    episodes: Sequence[Episode] = ()
    joined: Sequence[NewAgent] = ()
    lost: Sequence[int] = ()
    """The indices of the envs whose episodes broke off, without final rows, before any of the other events."""


@dataclass(slots=True)
class RolloutProgress:
    """How far a rollout has come."""

    calls: int = 0
    """How often the batch of envs was stepped."""
    steps: int = 0
    """The env steps that this gave, summed over the envs."""
    rounds: int = 0
    """The rounds that have ended and had a step."""


class Adapter(ABC):
    """A batch of envs behind one interface, whatever API they have. A subclass sets `info` and `readers`."""

    info: EnvInfo
    readers: list[ObservationReader]
    """The observation reader of each agent group."""
    first_seeded: SeededCalls | None = None
    """The calls of the first env, if each of its episodes has a seed."""
    _lasting = LastingState([])

    @property
    def num_envs(self) -> int:
        return self.info.num_envs

    @property
    def agents(self) -> dict[str, int]:
        return self.info.agents

    @property
    def groups(self) -> list[AgentSpec]:
        return self.info.groups

    def left_in_rollout(self, length: int, progress: RolloutProgress) -> int:
        """Returns what a rollout of this length still lacks, in steps of each env or in rounds. With 0, it is done."""
        return length - (progress.rounds if self.info.plays_in_rounds else progress.calls)

    @abstractmethod
    def start(self) -> StepResult:
        """Returns the first rows of the first episodes."""

    @abstractmethod
    def step(self, actions: Sequence[Sequence[Array]]) -> StepResult:
        """Steps every env, and resets those whose episodes end.

        `actions` holds, for each agent group, one array per action leaf, in the order of the rows that were ready to
        act.
        """

    def next_round(self, number: int) -> StepResult:
        """Resets all envs, once none has a row that is ready to act. Their seeds follow from the round's number."""
        raise NotImplementedError

    def configure(self, attributes: Mapping[str, Any]) -> None:
        """Sets existing attributes of every env."""
        self._configure(attributes)
        # A resumed run sets them again, which is wrong for one that the env has since put back to its first value.
        self._lasting.always_read(attributes)

    @abstractmethod
    def _configure(self, attributes: Mapping[str, Any]) -> None: ...

    def remembers_episodes(self) -> bool:
        """Returns whether a numbered episode depends on those before it. No step may follow."""
        try:
            return self.first_seeded is not None and self.first_seeded.remembers_episodes()
        except Exception:  # An env that is elsewhere in its data may reject the same actions.
            return True

    def repeats_episodes(self) -> bool:
        """Returns whether copies that each walk through their data have played the same of it. No step may follow."""
        return self.num_envs > 1 and not self.info.sets_num_envs and self.remembers_episodes()

    def lasting_state(self) -> list[Any]:
        """Returns what the envs keep from one episode to the next."""
        return self._lasting.read()

    def start_anew(self, kept: Kept, clock: int) -> StepResult:
        """Gives new envs what earlier ones kept, and returns the first rows in place of those of `start`.

        `clock` says how far the run has come. It changes the seeds, so that the first episodes are not played again.
        """
        self._lasting.restore(kept.lasting)
        if kept.newer:
            self.configure(kept.newer)
        # Those attributes are from the middle of an episode, such as its position, which only a reset clears.
        return self._reset_all(clock)

    def _reset_all(self, clock: int) -> StepResult:
        """Resets new envs. An adapter must define it if it has `_lasting`, unless it plays in rounds."""
        return self.start()

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """Returns the episodes in progress, and under `lasting` what `lasting_state` returns."""

    @abstractmethod
    def load_state_dict(self, state: Mapping[str, Any]) -> StepResult:
        """Restores the episodes in progress. If an episode has to restart, its agents are reported in `joined`."""

    @abstractmethod
    def close(self) -> None: ...


def split_evenly(total: int, parts: int, first: int = 0) -> list[range]:
    """Splits `total` indices, from `first` on, into consecutive ranges whose lengths differ by at most 1."""
    bounds = [first + total * part // parts for part in range(parts + 1)]
    return [range(low, high) for low, high in pairwise(bounds)]
