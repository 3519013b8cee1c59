"""What algorithms with a replay buffer share: its settings, the buffer itself and the pace of updates."""

import logging
import math
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np
import psutil
from pydantic import model_validator

from reinforge.algorithms.common.sampling import BatchSource, Bootstrapping
from reinforge.core.errors import SettingsError
from reinforge.core.schedules import Rate, Schedule
from reinforge.core.settings import Count, Fraction, Natural, Positive
from reinforge.core.spaces import Arrays
from reinforge.data.replay import PrioritizedSampler, ReplayBuffer, Sequences, UniformSampler
from reinforge.data.replay.buffer import row_bytes
from reinforge.data.table import Table
from reinforge.learner import Learner
from reinforge.policy import Policy
from reinforge.policy.exploration import Exploration, WarmUp
from reinforge.policy.networks.encoders import zeros_for

logger = logging.getLogger("reinforge")


class OffPolicy(Bootstrapping):
    """The settings of an algorithm that learns from a replay buffer."""

    learns_from_replay: ClassVar[bool] = True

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
    save_replay: bool = True
    """Whether the newest checkpoint holds the replay buffer. Without it, a resumed run warms up again."""

    @model_validator(mode="after")
    def _applicable(self) -> Self:
        if not self.prioritized:
            self.refuse_changed(["priority_exponent", "importance_exponent"], "applies only with prioritized: true")
        return self

    def check_run(self, steps: int, num_envs: int) -> None:
        super().check_run(steps, num_envs)
        if self.replay_capacity < (rows := (self.rollout_length + 1) * num_envs):
            raise SettingsError(f"algorithm.replay_capacity: is less than one rollout, which has {rows} rows or more")
        if steps <= self.warmup_steps:
            logger.warning(f"The run ends within its {self.warmup_steps:,} warmup_steps, so nothing will be learned.")

    def build_exploration(self, policy: Policy) -> Exploration:
        chosen = super().build_exploration(policy)
        return WarmUp(chosen, self.warmup_steps, policy.device) if self.random_warmup and self.warmup_steps else chosen

    def source(self, learner: Learner, sequences: Sequences) -> "BatchSource":
        return ReplaySource(self, learner, sequences, example_row(learner.policy, sequences))


def example_row(policy: Policy, sequences: Sequences) -> Arrays:
    """Returns one row of each column that the replay buffer must store, which shows its shape and dtype."""
    known = zeros_for({**policy.connectors.stored_spaces, **policy.spec.critic_spaces}, 1) | policy.head.example
    arrays = {name: value.numpy(force=True) for name, value in known.items()}
    arrays["mask"] = np.ones((1, policy.spec.agent.mask_size), np.bool_)
    memory = {name: value[None].numpy(force=True) for name, value in policy.initial_memory().items()}
    return {name: arrays[name] for name in (*sequences.inputs, *sequences.outputs)} | memory


class ReplaySource(BatchSource):
    """Adds each rollout to a replay buffer, and asks for one gradient step every `steps_per_update` env steps."""

    table: ReplayBuffer

    def __init__(self, settings: OffPolicy, learner: Learner, sequences: Sequences, example: Arrays) -> None:
        super().__init__(sequences)
        self._settings, self._learner = settings, learner
        capacity = learner.shard(settings.replay_capacity)
        size, room = row_bytes(example) + 32 * settings.prioritized, psutil.virtual_memory().total
        if capacity * size > room:
            raise SettingsError(
                f"algorithm.replay_capacity: {capacity:,} rows of {size:,} bytes need {capacity * size / 2**30:,.1f} "
                f"GiB, and this machine has {room / 2**30:,.1f} GiB. Half of that holds {room // 2 // size:,} rows."
            )
        self.table = ReplayBuffer(example, list(learner.policy.head.by_leaf), capacity)
        self.sampler = UniformSampler(self.table, learner.random)
        if settings.prioritized:
            self.sampler = PrioritizedSampler(self.table, learner.random, capacity, settings.priority_exponent)
            self._correction = learner.schedule("importance_exponent", settings.importance_exponent)
        learner.replay = self
        # These are the env step at which the buffer began to fill, and the gradient steps since then.
        self._began: int | None = None
        self._updates = 0

    def receive(self, table: Table) -> int:
        settings, progress = self._settings, self._learner.progress
        if self._began is None:
            self._began = progress.before
        self.sampler.admit(self.table.append(table))
        if isinstance(self.sampler, PrioritizedSampler):
            self.sampler.correction = float(self._correction)
        self._learner.log("replay_rows", len(self.table))
        if not table.trainable[-self.table.capacity :].any() and not self.table.trainable.any():
            return 0
        owed = math.floor((progress.steps - self._began - settings.warmup_steps) / settings.steps_per_update)
        due, self._updates = max(owed - self._updates, 0), max(owed, self._updates)
        return due

    def state_dict(self) -> dict[str, Any]:
        if not self._settings.save_replay:
            return {}
        parts = {"ring": self.table.state_dict(), "sampler": self.sampler.state_dict()}
        return parts | {"began": self._began, "updates": self._updates}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if (stored := state["ring"]["capacity"]) != self.table.capacity:
            raise SettingsError(
                f"algorithm.replay_capacity: the stored replay has {stored:,} rows, so it cannot change"
            )
        self.table.load_state_dict(state["ring"])
        self.sampler.load_state_dict(state["sampler"])
        self._began, self._updates = state["began"], state["updates"]
