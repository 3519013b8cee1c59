"""What all algorithms share that sample their minibatches, whether from a replay buffer or from a dataset."""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import Any, ClassVar

import numpy as np
from pydantic import Field

from reinforge.algorithms.common.base import Algorithm
from reinforge.core.errors import SettingsError
from reinforge.core.settings import Count, Natural, Positive
from reinforge.data.table import Table
from reinforge.learner import Learner, Objective
from reinforge.learner.minibatches import Samples
from reinforge.learner.minimizer import Minimizer
from reinforge.learner.stacks import Minibatches
from reinforge.policy import Network
from reinforge.spaces.leaves import Array

_VALIDATION_STEPS = 2048


class ReplayAlgorithm(Algorithm):
    """The settings of an algorithm that samples its minibatches from stored rows."""

    default_num_envs: ClassVar[int] = 1
    takes_stale_rows: ClassVar[bool] = True
    default_network: ClassVar[dict[str, Any]] = {
        "hidden": (256, 256),
        "activation": "relu",
        "initialization": "pytorch",
    }

    minibatch_size: Count = 256
    max_grad_norm: Positive | None = None
    scale_rewards: bool = False
    burn_in: Natural = 8
    """With memory, the number of steps before a sampled sequence that refresh the state and are not learned from."""

    def check_network(self, network: Network) -> None:
        if network.memory is None:
            self.refuse_changed(["burn_in"], "applies only with network.memory")

    @property
    def reward_steps(self) -> int:
        """The number of rewards that a minibatch sums for each step."""
        return 1

    def source(self, learner: Learner, columns: Sequence[str] = (), critic: bool = True) -> "BatchSource":
        """Returns the replay buffer or the dataset. Without `critic`, minibatches lack the inputs that only it sees."""
        raise NotImplementedError


class Bootstrapping(ReplayAlgorithm):
    """The settings of an algorithm that learns values by bootstrapping from stored transitions."""

    fixes_distribution: ClassVar[bool] = True
    finds_reward_unit: ClassVar[bool] = True

    n_step: Count = 1
    """The number of rewards that a target sums before it bootstraps."""
    tau: float = Field(0.005, gt=0, le=1)
    """The fraction by which target networks move toward the online networks. With 1, they become copies."""
    target_update_every: Count = 1
    """The number of gradient steps between moves of the target networks."""

    def check_network(self, network: Network) -> None:
        super().check_network(network)
        if self.has_critic and network.pointers:
            raise SettingsError(f"network.pointers: the critic of {self.label} cannot value items. PPO and DQN can.")

    @property
    def reward_steps(self) -> int:
        return self.n_step


class BatchSource:
    """The stored rows that an objective samples from, a replay buffer or a dataset, and the pace at which it does."""

    held_out: Array = np.zeros(0, np.int64)
    """The rows that are kept out of training, for a validation loss."""

    def __init__(self, samples: Samples) -> None:
        self.samples = samples
        # It is counted here because setting an attribute of an `nn.Module` is slow.
        self.minibatches_used = 0

    def receive(self, table: Table) -> int:
        """Takes an iteration's table, and returns the number of gradient steps to take now."""
        raise NotImplementedError

    def sample(self, size: int, count: int) -> Minibatches:
        """Returns `count` minibatches of `size` steps each."""
        return self.samples.sample(size, count)


class ReplayObjective(Objective):
    """An objective that learns from sampled sequences. A subclass adds `minimizers_of`."""

    priorities: ClassVar[str | None] = "error"
    """The result of the first loss that has each step's TD error, if any."""

    def __init__(self, learner: Learner, source: BatchSource, minibatch_size: int) -> None:
        super().__init__(learner)
        self.source = source
        self._minibatch_size = minibatch_size

    @property
    def updates(self) -> int:
        """The number of minibatches that it has learned from."""
        return self.source.minibatches_used

    def minimizers_of(self, update: int) -> tuple[Minimizer, ...]:
        """Returns the minimizers that take a step in turn on the minibatch of this number, counted from 1."""
        raise NotImplementedError

    def update(self, table: Table) -> None:
        source = self.source
        for stack in source.sample(self._minibatch_size, source.receive(table)).stacks():
            first = self.updates + 1
            start = 0
            for minimizers, alike in groupby(map(self.minimizers_of, range(first, first + len(stack)))):
                part = stack.part(start, start + len(list(alike)))
                start += self.learner.minimize(Minibatches([part]), *minimizers, priorities=self.priorities)
            source.minibatches_used += len(stack)
        self.learner.log("updates", self.updates)
        if len(source.held_out):
            self._validate()

    def _validate(self) -> None:
        """Logs the losses on held-out rows. They are the same rows each time, so that the figures can be compared."""
        samples = self.source.samples
        minimizers = self.learner.minimizers
        length = samples.sequences.length
        rows = np.random.default_rng(0).permutation(self.source.held_out)[: _VALIDATION_STEPS // length + 1]
        # All rows at once could need far more memory than training does, so they go in minibatches of its size.
        batch = max(self._minibatch_size // length, 1)
        measured = []
        for starts in np.resize(rows, (math.ceil(len(rows) / batch), batch)):
            minibatch = samples.sequences(samples.table, starts)
            measured.append([minimizer.measure(minibatch) for minimizer in minimizers])
        means = np.mean(measured, 0)
        losses = {minimizer.prefix: float(loss) for minimizer, loss in zip(minimizers, means, strict=True)}
        for prefix, loss in (losses | {"": sum(losses.values())}).items():
            self.learner.log(f"validation_{prefix}loss", loss)

    def get_extra_state(self) -> int:
        return self.updates

    def set_extra_state(self, state: int) -> None:
        self.source.minibatches_used = state
