"""What algorithms with a replay buffer share: its settings, the buffer itself and the pace of updates."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

from pydantic import model_validator

from reinforge.algorithms.common.demonstrations import Demonstrations
from reinforge.algorithms.common.sampling import BatchSource, Bootstrapping
from reinforge.core.errors import SettingsError
from reinforge.core.keep import Keep
from reinforge.core.schedules import Rate, Schedule
from reinforge.core.settings import Count, Fraction, Natural, Positive
from reinforge.data.replay.hindsight import AnyHer
from reinforge.data.table import Table
from reinforge.learner import Learner
from reinforge.learner.replay import Replay
from reinforge.learner.stacks import Minibatches
from reinforge.policy import NetworkPolicy
from reinforge.policy.exploration import Exploration, WarmUp


class OffPolicy(Bootstrapping):
    """The settings of an algorithm that learns from a replay buffer."""

    learns_from_replay: ClassVar[bool] = True
    takes_demonstrations: ClassVar[bool] = True

    rollout_length: Count = 16
    replay_capacity: Count = 1_000_000
    """The number of rows that the replay buffer holds."""
    warmup_steps: Natural = 1000
    """The number of env steps before the first update."""
    random_warmup: bool = True
    """Whether actions are random during the warm-up."""
    steps_per_update: Positive = 1.0
    """The number of env steps for each gradient step. Below 1, there are several gradient steps for each env step."""
    prioritized: bool = False
    """Whether rows with a large TD error are replayed more often."""
    priority_exponent: Fraction = 0.6
    """How strongly priorities count (alpha). With 0, sampling is uniform."""
    importance_exponent: Rate = Schedule(start=0.4, end=1)
    """How fully importance weights correct the bias of prioritised sampling (beta). With 1, they do so fully."""
    her: AnyHer = None
    """Hindsight experience replay, for goal envs. It is `true`, or a group of settings."""
    save_replay: bool = True
    """Whether the newest checkpoint holds the replay buffer. Without it, a resumed run warms up again."""

    @model_validator(mode="after")
    def _applicable(self) -> Self:
        if not self.prioritized:
            self.refuse_changed(["priority_exponent", "importance_exponent"], "applies only with prioritized: true")
        return self

    def check_run(self, steps: int, num_envs: int) -> None:
        super().check_run(steps, num_envs)
        rows = (self.rollout_length + 1) * num_envs
        if self.replay_capacity < rows:
            raise SettingsError(f"algorithm.replay_capacity: is less than one rollout, which has {rows} rows or more")

    def for_run(self, steps: int, num_envs: int) -> Self:
        """Shortens the warm-up of a run that would end without an update, unless the user chose its length."""
        rollout = self.rollout_length * num_envs
        longest = math.floor(math.ceil(steps / rollout) * rollout - self.steps_per_update)
        if self.warmup_steps <= longest:
            return self
        if "warmup_steps" in self.model_fields_set or longest < 0:
            raise SettingsError(
                f"steps: the run would end after {steps:,} steps without an update, as the first comes after "
                f"{self.warmup_steps:,} warmup_steps and {self.steps_per_update:g} steps_per_update. Raise steps, or "
                "lower algorithm.warmup_steps."
            )
        return self.changed(warmup_steps=min(steps // 2, longest))

    def build_exploration(self, policy: NetworkPolicy) -> Exploration:
        chosen = super().build_exploration(policy)
        if self.random_warmup and self.warmup_steps:
            return WarmUp(chosen, self.warmup_steps, policy.device)
        return chosen

    def replay_buffer(self, learner: Learner, columns: Sequence[str] = (), **options: Any) -> Replay:
        """Returns the learner's replay buffer with these settings. `options` go to `Learner.replay_buffer`."""
        return learner.replay_buffer(
            self.replay_capacity,
            columns,
            n_step=self.n_step,
            burn_in=self.burn_in,
            prioritized=self.prioritized,
            priority_exponent=self.priority_exponent,
            importance_exponent=self.importance_exponent,
            her=self.her,
            **options,
        )

    def source(self, learner: Learner, columns: Sequence[str] = (), critic: bool = True) -> "BatchSource":
        return ReplaySource(self, learner, self.replay_buffer(learner, columns, critic=critic))


class ReplaySource(BatchSource):
    """Adds each rollout to a replay buffer, and asks for one gradient step every `steps_per_update` env steps."""

    samples: Replay

    def __init__(self, settings: OffPolicy, learner: Learner, replay: Replay) -> None:
        super().__init__(replay)
        self._settings = settings
        self._learner = learner
        # The pace is saved with the buffer, since a run that resumes without its buffer must warm up again.
        learner.replay = self
        # These are the env step at which the buffer began to fill, and the gradient steps since then.
        self._began: int | None = None
        self._updates: int | None = 0
        self._demonstrations = Demonstrations(replay, learner) if learner.dataset else None

    def sample(self, size: int, count: int) -> Minibatches:
        return (self._demonstrations or self.samples).sample(size, count)

    def _warmup_to_skip(self) -> int:
        """Returns the steps by which to shorten a second warm-up, which would otherwise last until the run ends."""
        settings = self._settings
        progress = self._learner.progress
        if not progress.fraction:
            return 0
        left = round(progress.before / progress.fraction) - progress.before
        if not 0 < left < settings.warmup_steps + settings.steps_per_update:
            return 0
        return max(settings.warmup_steps - left // 2, 0)

    def _updates_by(self, steps_since_began: int) -> int:
        """Returns the gradient steps that are owed after this many env steps. It is negative in the warm-up."""
        return math.floor((steps_since_began - self._settings.warmup_steps) / self._settings.steps_per_update)

    def receive(self, table: Table) -> int:
        progress = self._learner.progress
        if self._began is None:
            self._began = progress.before - self._warmup_to_skip()
        self.samples.add(table)
        self._learner.log("replay_rows", len(self.samples))
        if not self.samples.has_steps:
            return 0
        owed = self._updates_by(progress.steps - self._began)
        if self._updates is None:
            # A fork has no count, so that a new pace neither makes up for the past nor waits for it.
            self._updates = max(self._updates_by(progress.before - self._began), 0)
        due = max(owed - self._updates, 0)
        self._updates = max(owed, self._updates)
        return due

    def state_dict(self) -> dict[str, Any]:
        if not self._settings.save_replay:
            return {}
        return self.samples.state_dict() | {"began": self._began, "updates": self._updates}

    def load_state_dict(self, state: Mapping[str, Any], keep: Keep) -> None:
        self.samples.load_state_dict(state, keep)
        self._began = state["began"]
        self._updates = state["updates"] if keep.settings else None
