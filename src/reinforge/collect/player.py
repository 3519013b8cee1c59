"""The interface between the runner and whatever chooses actions."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from reinforge.capture.named import power_of_two
from reinforge.data.table import Table
from reinforge.spaces.leaves import Array, Arrays


class AgentBatch(NamedTuple):
    """Says which agent each row of a batch belongs to."""

    slot: Array
    identity: Array
    """Each row's `stream`, `world`, `agent` and `game` columns, as [rows, 4]."""
    padding: Array | None
    """Row indices that pad the batch to one of a few sizes, since each size is captured by itself."""


def padding_for(count: int, num_envs: int) -> Array | None:
    """Returns the row indices that pad a batch to a power of two, or None if it is one or a multiple of the envs."""
    if count % num_envs == 0:
        return None
    size = power_of_two(count)
    if size == count:
        return None
    return np.minimum(np.arange(size), count - 1)


class Player:
    """Chooses actions for some of a runner's agents. A player that keeps no state needs to define only `act`."""

    @property
    def engine(self) -> str:
        """The engine that it acts with. A player without a network must not make the runner count as eager."""
        return "captured"

    def act(self, agents: AgentBatch, columns: Arrays) -> list[Array]:
        """Returns the actions for the env, as one array for each leaf of the action space."""
        raise NotImplementedError

    def examine(self, columns: Arrays) -> None:
        """Raises if the env's first rows show that it cannot play there."""

    def begin(self, steps: int, fraction: float, version: int) -> dict[str, float]:
        """Prepares a learning player for a rollout with this version of the weights, and returns its metrics."""
        return {}

    def join(self, slots: list[int]) -> None:
        """Tells the player that the agents in these slots start a trajectory."""

    def finish(self, agents: AgentBatch, columns: Arrays) -> None:
        """Gives the player the final rows of these agents' trajectories."""

    def flush(self, ready: list[tuple[AgentBatch, Arrays]], unfinished: Array) -> Table | None:
        """Returns the rows since the last flush as a table, if the player records any."""
        return None

    def state_dict(self) -> dict[str, Any]:
        """Returns what it remembers, as JSON's values and arrays. Keys must be text, so list what is kept by slot."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        pass

    def lost_memories(self) -> list[str]:
        """Names what `load_state_dict` could not restore, without which it cannot go on with its episodes."""
        return []
