"""Watches the first episodes of a run for faults that no single step shows."""

import logging
from collections import defaultdict
from collections.abc import Mapping

import numpy as np
from gymnasium.spaces import Box

from reinforge.core.errors import BrokenContract
from reinforge.data.table import Table
from reinforge.envs import Episode
from reinforge.policy import Policy
from reinforge.spaces.leaves import Array, Leaf

logger = logging.getLogger("reinforge")

ONE_STEP_EPISODES = (
    "Every episode was truncated after one step, so the policy never acts on what follows. Check the order of the "
    "values that step returns, and the time limit. A task of one step should end as terminated."
)
_COMPARED_STARTS = 10
_LONGEST_CYCLE = 4
_WATCHED_EPISODES = 200


def never_acted(agents: list[str], episodes: int) -> str:
    return f"{', '.join(agents)} never acted, in {episodes:,} episodes. Does the env pass the turn on?"


def idle_agents(episodes: list[Episode]) -> list[str]:
    """Returns the agents that were in some of these episodes, but acted in none."""
    acted = {agent for episode in episodes for agent in episode.policies}
    present = dict.fromkeys(agent for episode in episodes for agent in episode.returns)
    return [agent for agent in present if agent not in acted]


def _looks_random(starts: Array) -> bool:
    """Returns false for starts [episodes, values] that stay, repeat or only grow, as they may by design."""
    changes = np.diff(starts, axis=0)
    if ((changes >= 0).all(0) | (changes <= 0).all(0)).all():
        return False
    return not any(np.array_equal(starts[cycle:], starts[:-cycle]) for cycle in range(1, _LONGEST_CYCLE + 1))


def outside_bounds(leaf: Leaf, values: Array) -> str | None:
    """Describes the first of these values [rows, ...] that lies outside the leaf's Box."""
    if not isinstance(leaf.space, Box) or values.shape[1:] != leaf.space.shape:
        return None
    outside = (values < leaf.space.low) | (values > leaf.space.high)
    if not outside.any():
        return None
    row, *position = np.argwhere(outside)[0].tolist()
    element = tuple(position)
    low = leaf.space.low[element]
    high = leaf.space.high[element]
    value = values[row][element]
    return f"{leaf.name}{position or ''} was {value:g}, outside its declared bounds [{low:g}, {high:g}]."


class EnvWatch:
    """Raises if all envs play the same episodes, if all episodes are cut after one step, or if an agent never acts."""

    def __init__(self, policies: Mapping[str, Policy], has_copies: bool) -> None:
        # A connector with a state stores its own output in the place of the env's.
        self._unchecked = {name: policy for name, policy in policies.items() if not policy.connectors.observes}
        self._starts: defaultdict[int, list[Array]] | None = defaultdict(list) if has_copies else None
        self._episodes: list[Episode] | None = []
        self._has_terminated = False

    def add(self, tables: Mapping[str, Table], episodes: list[Episode]) -> None:
        """Takes in one iteration's rollouts and episodes. Each check stops once it has seen enough."""
        if self._unchecked:
            for name in self._unchecked.keys() & tables.keys():
                self._check_bounds(self._unchecked.pop(name), tables[name])
        if self._starts is not None and tables:
            self._compare_starts(self._starts, tables[min(tables)])
        if self._episodes is not None and episodes:
            self._has_terminated |= any(table["terminated"].any() for table in tables.values())
            self._judge_episodes(self._episodes, episodes)

    def _check_bounds(self, policy: Policy, table: Table) -> None:
        """Warns of a value outside its space. The policy does not rely on the bounds, so it only hints at a fault."""
        for leaf in policy.spec.agent.observation_leaves:
            problem = outside_bounds(leaf, table[leaf.name][~table["terminated"]])
            if problem:
                logger.warning(f"{problem} It is used as it is.")

    def _judge_episodes(self, seen: list[Episode], episodes: list[Episode]) -> None:
        seen += episodes
        if len(seen) < _WATCHED_EPISODES:
            return
        self._episodes = None
        if not self._has_terminated and all(episode.length == 1 for episode in seen):
            raise BrokenContract(ONE_STEP_EPISODES)
        idle = idle_agents(seen)
        if idle:
            raise BrokenContract(f"{never_acted(idle, len(seen))} Give no rewards to a name that is not a player.")

    def _compare_starts(self, starts: defaultdict[int, list[Array]], table: Table) -> None:
        seen = [column for name, column in table.columns.items() if name.startswith("observation")]
        columns = [column for column in seen if not column.dtype.hasobject]
        if not columns:
            return
        rows = np.flatnonzero((table["step"] == 0) & table.trainable)
        for row in rows[np.argsort(table["stream"][rows])]:
            own = starts[int(table["world"][row])]
            if len(own) == _COMPARED_STARTS:
                continue
            own.append(np.concatenate([column[row].ravel() for column in columns]).astype(np.float64))
            earlier = next(other for other in starts.values() if len(other) >= len(own))
            if not np.array_equal(earlier[len(own) - 1], own[-1]):
                self._starts = None
                return
        complete = [own for own in starts.values() if len(own) == _COMPARED_STARTS]
        if len(complete) < 2:
            return
        self._starts = None
        if _looks_random(np.stack(complete[0])):
            raise BrokenContract(
                "the copies of the env all play the same episodes, whatever their seeds. Call "
                "super().reset(seed=seed) in reset and choose the episode with self.np_random, or tell the copies "
                "apart by a constructor argument `env_index`, or set num_envs=1."
            )
