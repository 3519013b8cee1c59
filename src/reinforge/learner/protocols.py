"""What a learner is given: an algorithm, and the progress of the run."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from reinforge.core.keep import Keep
from reinforge.core.parts import Part


class Stateful(Protocol):
    """Something that is saved with the run, and of which a fork keeps only what fits."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any], keep: Keep) -> None: ...


class AlgorithmLike(Protocol):
    """Builds an `Objective` and a `RewardModel`. Those and the learner import this module, so it cannot name them."""

    @property
    def optimizer(self) -> Part: ...

    @property
    def losses(self) -> tuple[Part, ...]: ...

    @property
    def trains_agents_as_team(self) -> bool: ...

    @property
    def finds_reward_unit(self) -> bool: ...

    @property
    def gamma(self) -> float: ...

    def build(self, learner: Any) -> Any: ...

    def build_reward_model(self, learner: Any) -> Any: ...


@dataclass(frozen=True)
class Progress:
    """How far the run has come when an update starts."""

    before: int
    """The env steps before the rollout that is being learned from."""
    steps: int
    """The env steps including that rollout."""
    fraction: float
    """The fraction of the run that lay before that rollout, from 0 to 1."""
    multipliers: tuple[float, ...] = ()
    """The Lagrange multiplier of each constraint."""

    def updates_due(self, steps_per_update: float) -> int:
        """Returns how many gradient steps the latest rollout has earned, at one for this many env steps."""
        return int(self.steps // steps_per_update - self.before // steps_per_update)
