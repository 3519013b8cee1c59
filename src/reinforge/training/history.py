"""Reads the trends of a run from its rows of metrics and its stored config, without importing any code it names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from reinforge.core.settings import dotted
from reinforge.multiagent.policy_map import policy_name
from reinforge.spaces.leaves import Array

# Before this many steps, a return that has not risen says nothing.
_FEWEST_STEPS = 10_000
_ROUNDING = 1e-6
_FEWEST_RETURNS = 6


def early(values: Array) -> float:
    """Returns the median of a curve's first third."""
    return float(np.median(np.array_split(values, 3)[0]))


def late(values: Array) -> float:
    """Returns the median of a curve's last third."""
    return float(np.median(np.array_split(values, 3)[-1]))


@dataclass(frozen=True)
class History:
    """A run so far, as seen by one of its policies."""

    rows: Sequence[Mapping[str, Any]]
    config: Mapping[str, Any]
    policy: str = ""
    """The name in front of its metrics, which is empty unless several policies learn."""

    def full_name(self, metric: str) -> str:
        return f"{self.policy}/{metric}" if self.policy else metric

    def curve(self, name: str) -> Array:
        """Returns the metric's values in the rows that have one."""
        return np.array([row[name] for row in self.rows if isinstance(row.get(name), int | float)], float)

    def place_of(self, setting: str) -> str | None:
        """Returns the dotted name under which the policy has this setting, or None if the run has no such setting."""
        entries = self.config.get("policies")
        group = setting.partition(".")[0]
        if self.policy and isinstance(entries, Mapping):
            for key, entry in entries.items():
                if policy_name(key) == self.policy and entry.get(group):
                    setting = f"policies.{key}.{setting}"
        if any(f"{name}.".startswith(f"{setting}.") for name in dotted(self.config)):
            return setting
        return None

    def setting(self, name: str) -> Any:
        """Returns the value of a setting that is no group, or None."""
        return dotted(self.config).get(self.place_of(name) or "")

    @property
    def is_long(self) -> bool:
        return bool(self.rows[-1]["steps"] >= _FEWEST_STEPS)

    @property
    def returns(self) -> Array | None:
        """The training returns, or None if a healthy run need not raise them."""
        returns = self.curve("episode_return")
        if len(returns) < _FEWEST_RETURNS or not self.is_long:
            return None
        # These start out good, give up return on purpose, or may change the task or the opponent on the way.
        if any(map(self.config.get, ("init_from", "teacher", "constraints", "self_play", "callbacks"))):
            return None
        return None if self._is_constant_sum(returns) else returns

    def _is_constant_sum(self, returns: Array) -> bool:
        """Returns whether agents share out a fixed sum. A team that never finds a reward has a constant return too."""
        shares = [self.curve(name) for name in self.rows[-1] if name.endswith("/episode_return")]
        if not shares or np.ptp(returns) > _ROUNDING:
            return False
        is_contested = any(len(share) and np.ptp(share) > _ROUNDING for share in shares)
        return abs(returns[0]) < _ROUNDING or is_contested or self.setting("algorithm.name") == "alphazero"

    @property
    def has_risen(self) -> bool:
        """Whether the return ends above where it began, by more than its noise."""
        returns = self.returns
        return returns is not None and bool(late(returns) - returns[0] > 2 * np.median(np.abs(np.diff(returns))))

    @property
    def has_stalled(self) -> bool:
        return self.returns is not None and not self.has_risen
