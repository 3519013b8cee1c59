"""The parts of one update: the phases around the objective's own work, and the metrics that come out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from reinforge.core.errors import SettingsError
from reinforge.data.replay.hindsight import Hindsight, with_goals_swapped
from reinforge.data.table import OfflineData, Table
from reinforge.learner.minimizer import Minimizer
from reinforge.learner.mirror import Mirror
from reinforge.learner.reward_unit import RewardUnit
from reinforge.policy import Policy
from reinforge.policy.connectors import Pipeline
from reinforge.spaces.leaves import Array

Phase = Callable[[Table], None]
"""A part of an update. Several learners must wait for each other after each one."""

_TRAINERS_METRICS = "steps", "episodes", "engine"


@dataclass(slots=True)
class UpdatePlan:
    """Says what one update does with its table, and in which order."""

    policy: Policy
    device: torch.device
    update_objective: Phase
    update_reward_model: Callable[..., None]
    reward_unit: RewardUnit
    hindsight: Hindsight | None
    mirror: Mirror | None
    gamma: float
    dataset: OfflineData | None
    is_first: bool
    """Whether the run has taken no step before this table."""
    is_warming: bool
    """Whether the actor stays as it is while the critic warms up. Its observation statistics then do too."""
    imitate: Callable[[], None] | None
    """The steps toward the teacher, if any. They come last, to fit the statistics with which the policy will act."""

    def phases(self, table: Table | None) -> list[Phase]:
        """Returns the phases. A learner without a table gets as many as those with one, and runs none of them.

        Observation statistics move only after the objective's update, so that the loss sees the same inputs as acting
        did. The rows of a dataset do not move them.
        """
        phases: list[Phase] = []
        is_dataset = self.dataset is not None and table is self.dataset.table
        if self.reward_unit.is_open:
            phases.append(self._observe_dataset if is_dataset else self._observe_rollout)
        if is_dataset:
            return [*phases, self._learn]

        rows = table.trainable.nonzero()[0] if table else np.zeros(0, np.int64)
        policy = self.policy
        phases.append(partial(self._note_rewards, rows=rows))
        phases.append(partial(self._fit_returns, rows=rows))
        phases.append(partial(self.update_reward_model, rows=rows))
        if self.mirror:
            phases.append(partial(self.mirror.add_columns, rows=rows))
        phases.append(self._learn)
        if not self.is_warming:
            phases.append(partial(self._fit, rows=rows, connectors=policy.connectors))
        phases.append(partial(self._fit, rows=rows, connectors=policy.critic_connectors))
        if self.hindsight and not self.is_warming:
            phases.append(partial(self._fit_swapped_goals, rows=rows))
        imitate = self.imitate
        if imitate:
            phases.append(lambda _: imitate())
        return phases

    def _observe_rollout(self, table: Table) -> None:
        self._observe_rewards(table, table.trainable)

    def _observe_dataset(self, table: Table) -> None:
        assert self.dataset is not None
        if self.is_first:
            self._observe_rewards(table, self.dataset.training)

    def _observe_rewards(self, table: Table, rows: Array) -> None:
        self.reward_unit.observe(self.policy.connectors.shape_reward(table["reward"][table["next"][rows]]))

    def _note_rewards(self, table: Table, rows: Array) -> None:
        self.policy.connectors.note_rewards(table["reward"][table["next"][rows]])

    def _fit_returns(self, table: Table, rows: Array) -> None:
        following = table["next"][rows]
        returns = table["return"][following]
        if self.hindsight:
            # Hindsight makes successes before any is real, so the reward scale must allow for them from the start.
            returns = np.concatenate([returns, self.hindsight.best_returns(table, following, self.gamma)])
        self.policy.connectors.fit_returns(returns)

    def _learn(self, table: Table) -> None:
        self.reward_unit.follow_policy()
        self.update_objective(table)

    def _fit(self, table: Table, rows: Array, connectors: Pipeline) -> None:
        if self.mirror:
            # Statistics of one side alone would push the other side's images far out, where they are clipped.
            table, rows = self.mirror.with_images(table, rows)
        connectors.fit(table, rows, self.device)

    def _fit_swapped_goals(self, table: Table, rows: Array) -> None:
        # An achieved goal may take the place of a desired one, so the statistics of each must cover both.
        self.policy.connectors.fit(with_goals_swapped(table), rows, self.device)


def drain_metrics(
    scheduled: Mapping[str, float], minimizers: Sequence[Minimizer], logged: dict[str, list[float]], reward_scale: float
) -> dict[str, float]:
    """Returns an update's metrics, and empties `logged` and the minimizers' records for the next one."""
    metrics = dict(scheduled)
    for minimizer in minimizers:
        for name, value in minimizer.drain().items():
            # If two minimizers log the same name, the later one's gets its prefix.
            key = minimizer.prefix + name if name in metrics else name
            metrics[key] = value
    metrics |= {name: sum(values) / len(values) for name, values in logged.items()}
    logged.clear()
    if reward_scale != 1:
        metrics["reward_unit"] = reward_scale
        if "q_value" in metrics:
            metrics["q_value"] *= reward_scale
    taken = metrics.keys() & _TRAINERS_METRICS
    if taken:
        raise SettingsError(f"algorithm: logs '{taken.pop()}', which is one of the trainer's own metrics. Rename it.")
    return metrics
