"""The interface that every env adapter implements, and the helpers that adapters share."""

import logging
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from reinforge.core.errors import BrokenContract, EnvError, SettingsError
from reinforge.core.settings import suggestion
from reinforge.envs.infos import COST
from reinforge.envs.lasting import LastingState
from reinforge.envs.layers import layers_of
from reinforge.envs.seeded import SeededCalls
from reinforge.spaces import AgentSpec, ObservationReader, SpaceViolation
from reinforge.spaces.leaves import Array, Arrays
from reinforge.spaces.ragged import same_values

logger = logging.getLogger("reinforge")

ONLY_AGENT = "agent"
REPLAY_LIMIT = 10_000
"""The most steps that are replayed to restore an episode when a run resumes."""
OLD_API = (
    "That is the old Gym API. In Gymnasium's, `reset(self, *, seed=None, options=None)` returns (observation, info), "
    "and `step` returns (observation, reward, terminated, truncated, info). Change those two methods"
)
# Python's error messages when this library, or a wrapper in between, calls an env written for the old Gym API.
_OLD_API_SIGNS = re.compile(r"reset\(\) got an unexpected keyword argument '(seed|options)'|\(expected 5, got 4\)")


class NeedsThisProcess(SettingsError):
    """The env cannot be stepped in worker processes, so it has to run in this one."""


class Interrupted(EnvError):
    """Ctrl-C or SIGTERM came during a rollout that might never end."""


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


@dataclass(slots=True)
class Episode:
    """A finished episode: the index of its env (`world`), its length in steps, and each agent's return."""

    world: int
    length: int
    returns: dict[str, float]
    policies: dict[str, str] = field(default_factory=dict)
    """The policy that played each agent, filled in by the runner."""
    game: int = -1
    """The value of the `game` column in this episode's rows, filled in by the runner."""
    finals: dict[str, float] = field(default_factory=dict)
    """The numbers in the final info, averaged over agents. One that does not apply is NaN."""
    totals: dict[str, float] = field(default_factory=dict)
    """The sum of each number over the infos of all steps, averaged over agents."""
    conversation: list[str] = field(default_factory=list)
    """If the actions are text, the observations and the actions in turn."""

    @property
    def info(self) -> dict[str, float]:
        """The numbers in the final info, except that `cost` is the sum over the episode."""
        numbers = {name: value for name, value in self.finals.items() if not math.isnan(value)}
        return numbers | {COST: self.totals[COST]} if COST in self.totals else numbers

    @property
    def was_skipped(self) -> bool:
        """Whether its first observation was too long for the language model, so that its return means nothing."""
        return len(self.conversation) == 1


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


class Adapter(ABC):
    """A batch of envs behind one interface, whatever API they have. Agents with the same spaces form an agent group."""

    num_envs: int
    readers: list[ObservationReader]
    """The observation reader of each agent group."""
    agents: dict[str, int]
    """The agent group of each agent that is known in advance."""
    sets_num_envs = False
    """Whether the adapter was made from a vector env, which chooses the number of envs itself."""
    steps_itself = False
    """Whether the env steps its whole batch at once, so that workers cannot split it."""
    plays_in_rounds = False
    """Whether an env whose episode has ended waits for `next_round`."""
    takes_turns = False
    """Whether the env's API lets only one agent act in each step."""
    critic_keys: tuple[str, ...] = ()
    """The keys of the observation that the env's API reserves for the critic."""
    device = "cpu"
    """Where the env keeps its tensors, if that is the env's own choice."""
    may_share_state = False
    """Whether the env's code reaches something that another copy in this process could reach too."""
    max_steps: int | None = None
    """The step at which the adapter truncates episodes, if it does."""
    first_seeded: SeededCalls | None = None
    """The calls of the first env, if each of its episodes has a seed."""
    _lasting = LastingState([])

    @property
    def groups(self) -> list[AgentSpec]:
        return [reader.spec for reader in self.readers]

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

    @abstractmethod
    def configure(self, attributes: Mapping[str, Any]) -> None:
        """Sets existing attributes of every env."""

    def remembers_episodes(self) -> bool:
        """Returns whether a numbered episode depends on those before it. No step may follow."""
        try:
            return self.first_seeded is not None and self.first_seeded.remembers_episodes()
        except Exception:  # An env that is elsewhere in its data may reject the same actions.
            return True

    def lasting_state(self) -> list[Any]:
        """Returns what the envs keep from one episode to the next."""
        return self._lasting.read()

    def restore_lasting_state(self, states: Sequence[Any]) -> None:
        self._lasting.restore(states)

    @abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abstractmethod
    def load_state_dict(self, state: Mapping[str, Any]) -> StepResult:
        """Restores the episodes in progress. If an episode has to restart, its agents are reported in `joined`."""

    @abstractmethod
    def close(self) -> None: ...


def env_error(error: Exception, env_index: int | str | None, step: int, agent: str = ONLY_AGENT) -> EnvError:
    """Returns the error to raise for a failure in an env, naming the env, the agent and the step.

    If a whole batch has failed, `env_index` is what to call it, or None for a vector env.
    """
    where = "the vector env" if env_index is None else env_index if isinstance(env_index, str) else f"env {env_index}"
    if agent != ONLY_AGENT:
        where += f", agent {agent}"
    cause = str(error) if isinstance(error, SpaceViolation) else f"{type(error).__name__}: {error}"
    if old := _OLD_API_SIGNS.search(cause):
        cause += f". {OLD_API}"
    error_class = BrokenContract if old or isinstance(error, SpaceViolation) else EnvError
    return error_class(f"{where}, step {step}: {cause.rstrip('.')}.")


def another_copy(error: Exception) -> EnvError:
    """Returns the error to raise when one copy of an env has started but a further copy fails to."""
    return EnvError(
        f"{str(error).rstrip().rstrip('.')}. An earlier copy of the env did start. If there can be only one, set "
        "num_envs=1. If only one in each process, set `workers` to `num_envs`. If each needs a port or a file of its "
        "own, give its constructor the argument `env_index`."
    )


def set_attributes(env: Any, attributes: Mapping[str, Any]) -> None:
    """Sets each attribute on the innermost layer of the env that has it, since wrappers may forward only reads."""
    layers = layers_of(env)
    for name, value in attributes.items():
        if (owner := next((it for it in reversed(layers) if hasattr(it, name)), None)) is None:
            known = [key for key in vars(layers[-1]) if not key.startswith("_")]
            raise SettingsError(f"the env has no attribute '{name}'. {suggestion(name, known)}")
        setattr(owner, name, value)


def split_evenly(total: int, parts: int, first: int = 0) -> list[range]:
    return [range(first + low, first + high) for low, high in pairwise(total * at // parts for at in range(parts + 1))]


def concatenate(blocks: Sequence[Arrays]) -> Arrays:
    return {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}


def same_rows(first: Arrays, second: Arrays) -> bool:
    return all(same_values(column, second.get(name, ())) for name, column in first.items())


def report_unsaved(total: int) -> None:
    logger.warning(f"The env keeps its own state, which is not saved, so its {total} episodes in progress start anew.")


def report_restarts(restarted: int, total: int) -> None:
    if restarted:
        logger.warning(
            f"{restarted} of {total} episodes in progress start anew, so this resume is not exact: replaying their "
            f"actions did not lead to the saved observation, or would take over {REPLAY_LIMIT:,} steps."
        )
