"""Group Relative Policy Optimization (Shao et al. 2024), for language models."""

from typing import Any, ClassVar

import numpy as np
from pydantic import Field

from reinforge.core.registry import register
from reinforge.core.schedules import Rate
from reinforge.core.settings import Count
from reinforge.data.table import Table
from reinforge.language.algorithm import FromRewards
from reinforge.language.objective import LanguageObjective
from reinforge.learner import Learner
from reinforge.spaces.leaves import Array, Arrays
from reinforge.spaces.ragged import ragged


@register("algorithm", "grpo")
class GRPO(FromRewards):
    """Group relative policy optimisation, for language models. It needs no critic, as it compares the returns of a
    group of episodes that start alike.
    """

    default_num_envs: ClassVar[int] = 32
    default_network: ClassVar[dict[str, Any]] = {}
    has_critic: ClassVar[bool] = False

    group_size: int = Field(8, ge=2)
    """The number of envs that are reset with the same seed."""
    epochs: Count = 1
    """The number of passes over each rollout."""
    clip_range: Rate = 0.2
    """How far a token's probability ratio may move from 1 before its gradient stops."""
    normalize_advantages: bool = False
    """Whether advantages are divided by the deviation of their group's returns, as in the original GRPO."""

    @property
    def envs_per_group(self) -> int:
        return self.group_size

    def build(self, learner: Learner[Any]) -> "GRPOObjective":
        return GRPOObjective(self, learner)


def group_advantages(returns: Array, groups: Array, normalize: bool) -> Array:
    """Returns each return less its group's mean. It is exactly 0 in a group whose returns are all equal.

    Dividing by the deviation gives more weight to tasks that are very easy or very hard (Dr. GRPO, Liu et al. 2025).
    """
    advantages = np.zeros(len(returns), np.float32)
    for group in np.unique(groups):
        members = groups == group
        own = returns[members]
        if np.ptp(own):
            deviation = own.std() + 1e-4 if normalize else 1
            advantages[members] = (own - own.mean()) / deviation
    return advantages


class GRPOObjective(LanguageObjective):
    """Gives every token of an episode the same advantage."""

    _settings: GRPO

    def __init__(self, settings: GRPO, learner: Learner[Any]) -> None:
        super().__init__(settings, learner, settings.clip_range)

    def add_advantages(self, table: Table, episodes: list[Array], sequences: Arrays) -> None:
        gamma = self._settings.gamma
        groups = table["group"][[rows[0] for rows in episodes]]
        returns = np.array([table["reward"][rows[1:]] @ gamma ** np.arange(len(rows) - 1) for rows in episodes])
        advantages = group_advantages(returns, groups, self._settings.normalize_advantages)
        pairs = zip(sequences["valid"], advantages, strict=True)
        sequences["advantage"] = ragged(valid * advantage for valid, advantage in pairs)
        is_equal = [not advantages[groups == group].any() for group in np.unique(groups)]
        self.learner.log("equal_groups", np.mean(is_equal))

    def update(self, table: Table) -> None:
        self.learn(table, self._settings.epochs)
