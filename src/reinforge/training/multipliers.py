"""The Lagrange multiplier of each constraint, which a PID controller sets (Stooke et al. 2020).

Its gains suit any cost. The error is measured against the spread of the episodes' costs, and a multiplier weighs
advantages that all have the same size. So a multiplier of 1 makes the cost count as much as the reward.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from statistics import fmean, pstdev
from typing import Any

from reinforge.envs import Episode
from reinforge.training.differences import Cost

# The controller works on the logarithm of the multiplier plus this, and so moves by ratios once that is large.
_OFFSET = 0.1
# At this multiplier the reward has a tenth of the say. A larger integral would hardly speed the policy up, and would go
# on pushing long after the limit was met.
_LARGEST_INTEGRAL = math.log1p(10 / _OFFSET)
_PROPORTIONAL = 1.0
# The integral gain is for a whole run, but a long run is not slower to respond than one of this many steps.
_INTEGRAL = 30.0
_LONGEST_RUN = 5_000_000
# The integral falls more slowly than it rises, so that a policy has time to improve within its limit.
_RELEASE = 0.3
_DERIVATIVE = 0.5
_FEWEST_EPISODES = 16
# Training aims this many half-intervals below the limit, so that most evaluations show the policy to be within it.
_CAUTION = 1.5
# Where all episodes cost the same, an error of this fraction of the limit counts as a large one.
_LEAST_SPREAD = 0.05


def scaled_error(excess: float, spread: float) -> float:
    """Returns a cost's excess over its limit as a number from -1 to 1, which is 0.5 at one `spread`."""
    if not excess:
        return 0.0
    return excess / (abs(excess) + spread)


@dataclass
class Multiplier:
    """The controller of one constraint."""

    value: float = 0.0
    integral: float = 0.0
    error: float = 0.0
    gap: float = 0.0
    """How much more the deployed policy costs than the exploring one, with a margin for the evaluation's noise."""
    recent: list[float] = field(default_factory=list)
    """The costs of the latest training episodes."""

    @property
    def _in_training(self) -> float:
        return fmean(self.recent or [0.0])

    def note_evaluation(self, cost: Cost) -> None:
        self.gap = cost.mean + _CAUTION * (cost.high - cost.mean) - self._in_training

    def update(self, costs: Sequence[float], limit: float, share: float) -> None:
        """Takes the costs of the episodes that ended in an iteration, which was this share of the run."""
        self.recent = [*self.recent, *costs][-max(len(costs), _FEWEST_EPISODES) :]
        if not (self.recent or self.gap):
            return
        spread = max(pstdev(self.recent or [0.0]), _LEAST_SPREAD * abs(limit))
        error = scaled_error(self._in_training + self.gap - limit, spread)
        rise = max(error - self.error, 0.0)
        self.error = error
        gain = _INTEGRAL if error > 0 else _INTEGRAL * _RELEASE
        self.integral = min(max(self.integral + gain * share * error, 0.0), _LARGEST_INTEGRAL)
        output = self.integral + _PROPORTIONAL * error + _DERIVATIVE * rise
        self.value = _OFFSET * math.expm1(max(output, 0.0))


class Multipliers:
    """The controllers of all of a run's constraints. Several policies share them, as they share the limits."""

    def __init__(self, limits: Mapping[str, float], total_steps: int, learning: Collection[str]) -> None:
        """`learning` names the policies whose agents' costs count."""
        self._learning = learning
        self._limits = limits
        self._run_length = min(total_steps, _LONGEST_RUN)
        self._by_name = {name: Multiplier() for name in limits}

    @property
    def values(self) -> tuple[float, ...]:
        return tuple(multiplier.value for multiplier in self._by_name.values())

    def _cost_of(self, episode: Episode, name: str) -> float:
        others = [agent for agent, policy in episode.policies.items() if policy not in self._learning]
        return episode.totals_without(others).get(name, 0.0)

    def update(self, episodes: Sequence[Episode], steps: float) -> None:
        """Takes the episodes that ended in a rollout. The integral grows by its `steps`."""
        for name, multiplier in self._by_name.items():
            costs = [self._cost_of(episode, name) for episode in episodes]
            multiplier.update(costs, self._limits[name], steps / self._run_length)

    def note_evaluation(self, costs: Mapping[str, Cost]) -> None:
        """Takes the costs of the policy as it would be deployed, which are the ones that must be within the limits."""
        for name, multiplier in self._by_name.items():
            multiplier.note_evaluation(costs[name])

    def metrics(self) -> dict[str, float]:
        return {f"multiplier/{name}": multiplier.value for name, multiplier in self._by_name.items()}

    def state_dict(self) -> dict[str, Any]:
        return {name: asdict(multiplier) for name, multiplier in self._by_name.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._by_name = {name: Multiplier(**state[name]) for name in self._limits}
