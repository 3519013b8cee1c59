"""What every env adapter offers."""

import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from reinforge.core.contract import AgentSpec, ObservationReader, SpaceViolation
from reinforge.core.errors import BrokenContract, EnvError, SettingsError
from reinforge.core.settings import suggestion
from reinforge.core.spaces import Array, Arrays

logger = logging.getLogger("reinforge")

ONLY_AGENT = "agent"
REPLAY_LIMIT = 10_000
"""The most steps that are replayed to restore an episode."""
OLD_API = (
    "That is the old Gym API. In Gymnasium's, `reset(self, *, seed=None, options=None)` returns (observation, info), "
    "and `step` returns (observation, reward, terminated, truncated, info). Change those two methods"
)
# What Python says when this library, or a wrapper on the way, calls an env of that kind.
_OLD_API_SIGNS = re.compile(r"reset\(\) got an unexpected keyword argument '(seed|options)'|\(expected 5, got 4\)")


class NeedsThisProcess(SettingsError):
    """The env cannot be stepped in workers."""


class Rows(NamedTuple):
    """Observations and rewards for agents of one kind. Nobody changes these arrays once they are handed over."""

    slot: Array
    """A small number that is an agent's own while it lives, and is then used again."""
    columns: Arrays


class NewAgent(NamedTuple):
    slot: int
    env_index: int
    agent: str
    group: int


@dataclass(slots=True)
class Episode:
    world: int
    length: int
    returns: dict[str, float]
    policies: dict[str, str] = field(default_factory=dict)
    """The policy that played each agent, filled in by the runner."""
    game: int = -1
    """The `game` column of its rows, filled in by the runner."""
    info: dict[str, float] = field(default_factory=dict)
    """The single numbers in the final info, averaged over agents."""


class StepResult(NamedTuple):
    """What one step brings. It happened in this order: lives finished, episodes ended, lives joined, agents are due."""

    ready: Sequence[Rows | None]
    """For each kind, the agents that must act now."""
    steps: int = 0
    finished: Sequence[tuple[int, Rows]] = ()
    """Final rows with their kind. They have a `terminated` column."""
    episodes: Sequence[Episode] = ()
    joined: Sequence[NewAgent] = ()
    lost: Sequence[int] = ()
    """Worlds whose episodes broke off before all this, without final rows."""


class Adapter(ABC):
    """Steps a batch of worlds. Agents that have the same spaces are of one kind."""

    num_envs: int
    readers: list[ObservationReader]
    """One for each kind."""
    agents: dict[str, int]
    """The kind of each agent that is known in advance."""
    sets_num_envs = False
    """Whether it is a vector env, which sets the number of worlds itself."""
    max_steps: int | None = None
    """Where it truncates episodes."""

    @property
    def groups(self) -> list[AgentSpec]:
        return [reader.spec for reader in self.readers]

    @abstractmethod
    def start(self) -> StepResult:
        """The rows of the first episodes."""

    @abstractmethod
    def step(self, actions: Sequence[Sequence[Array]]) -> StepResult:
        """For each kind, takes one array per action leaf, in the order of the due rows. Ended worlds start anew."""

    @abstractmethod
    def configure(self, attributes: Mapping[str, Any]) -> None:
        """Sets existing attributes of every env."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abstractmethod
    def load_state_dict(self, state: Mapping[str, Any]) -> StepResult:
        """Restores the episodes in progress. The agents of one that had to start anew come as `joined`."""

    @abstractmethod
    def close(self) -> None: ...


def env_error(error: Exception, env_index: int | None, step: int, agent: str = ONLY_AGENT) -> EnvError:
    where = "the vector env" if env_index is None else f"env {env_index}"
    if agent != ONLY_AGENT:
        where += f", agent {agent}"
    cause = str(error) if isinstance(error, SpaceViolation) else f"{type(error).__name__}: {error}"
    if old := _OLD_API_SIGNS.search(cause):
        cause += f". {OLD_API}"
    group = BrokenContract if old or isinstance(error, SpaceViolation) else EnvError
    return group(f"{where}, step {step}: {cause.rstrip('.')}.")


def another_copy(error: Exception) -> EnvError:
    """For a failure to start a copy of an env whose first copy did start."""
    return EnvError(
        f"{str(error).rstrip().rstrip('.')}. An earlier copy of the env did start. If there can be only one, set "
        "num_envs=1. If only one in each process, set `workers` to `num_envs`. If each needs a port or a file of its "
        "own, give its constructor the argument `env_index`."
    )


def set_attributes(env: Any, attributes: Mapping[str, Any]) -> None:
    """On the innermost layer that has each, as a wrapper may only forward reading it."""
    layers = [env]
    while (inner := vars(layers[-1]).get("env", vars(layers[-1]).get("aec_env"))) is not None:
        layers.append(inner)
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
    return all(np.array_equal(column, second.get(name, ())) for name, column in first.items())


def report_restarts(restarted: int, total: int) -> None:
    if restarted:
        logger.warning(
            f"{restarted} of {total} episodes in progress start anew, so this resume is not exact: replaying their "
            f"actions did not lead to the saved observation, or would take over {REPLAY_LIMIT:,} steps."
        )
