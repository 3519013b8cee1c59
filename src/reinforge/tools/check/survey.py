"""Gathers statistics on an env's values while it is played, and reports what is odd about them."""

from collections.abc import Mapping

import numpy as np
from gymnasium.spaces import Box

from reinforge.collect import Rollout
from reinforge.envs import Adapter, Episode
from reinforge.policy import Policy
from reinforge.spaces.leaves import Array, Leaf
from reinforge.tools.check.report import Report
from reinforge.training.env_watch import ONE_STEP_EPISODES, idle_agents, never_acted, outside_bounds

# Beyond these sizes, a network cannot learn from a feature that is not normalised.
_TINY = 1e-4
_HUGE = 1e4


class Survey:
    """Takes in an env's rollouts of one step each, and then adds its findings to a report."""

    def __init__(self, env: Adapter, policies: Mapping[str, Policy]) -> None:
        self._env = env
        self._policies = policies
        self._steps = 0
        self._rewarded = False
        self._terminated = False
        self._episodes: list[Episode] = []
        self._outside: dict[str, str] = {}
        self._largest: dict[tuple[str, str], Array] = {}

    def add(self, rollout: Rollout) -> None:
        self._steps += 1
        self._episodes += rollout.episodes
        for name, table in rollout.tables.items():
            self._rewarded |= bool(table["reward"].any())
            self._terminated |= bool(table["terminated"].any())
            for leaf in self._policies[name].spec.agent.observation_leaves:
                self._add_values(name, leaf, table[leaf.name][~table["terminated"]])

    def _add_values(self, policy: str, leaf: Leaf, values: Array) -> None:
        if not isinstance(leaf.space, Box) or not len(values):
            return
        problem = outside_bounds(leaf, values)
        if problem:
            self._outside.setdefault(leaf.name, problem)
        if leaf.dtype.kind == "f" and not any(
            part.name == "normalize" for part in self._policies[policy].spec.connectors
        ):
            largest = self._largest.get((policy, leaf.name), 0)
            self._largest[policy, leaf.name] = np.maximum(largest, np.abs(values).max(0))

    def conclude(self, report: Report, max_steps: int | None) -> None:
        report.problems += self._outside.values()
        for reader in self._env.readers:
            for name, (found, declared) in reader.casts.items():
                report.notes.append(f"{name} is {found}, but its space declares {declared}. It is converted.")
        for (_, name), largest in self._largest.items():
            odd = np.argwhere((largest > _HUGE) | ((largest < _TINY) & (largest > 0)))
            if len(odd):
                report.notes.append(
                    f"{name}{odd[0].tolist() or ''} reaches {largest[tuple(odd[0])]:.2g}, and is not normalised. "
                    "A network can hardly learn from numbers of that size: set algorithm.normalize_observations."
                )
        if not self._rewarded:
            report.notes.append("Every reward was 0. If rewards are this sparse, the policy may never find one.")
        if not self._episodes and max_steps is None:
            report.notes.append(
                f"No episode ended in {self._steps:,} steps. If the task never ends, set evaluation.max_steps."
            )
        if len(self._episodes) > 1 and not self._terminated and all(episode.length == 1 for episode in self._episodes):
            report.problems.append(ONE_STEP_EPISODES)
        self._report_idle_agents(report)

    def _report_idle_agents(self, report: Report) -> None:
        idle = idle_agents(self._episodes)
        if idle:
            report.problems.append(never_acted(idle, len(self._episodes)))
        present = {agent for episode in self._episodes for agent in episode.returns}
        absent = [agent for agent in self._env.agents if agent not in present]
        if absent and self._episodes:
            report.notes.append(f"{', '.join(absent)} never acted, and never appeared in an episode.")
