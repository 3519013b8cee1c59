"""What all algorithms share that sample their minibatches, whether from a replay buffer or from a dataset."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import Field

from reinforge.algorithms.common.base import Algorithm
from reinforge.core.settings import Count, Natural, Positive
from reinforge.core.spaces import Array, Arrays
from reinforge.data.replay import Sequences, UniformSampler
from reinforge.data.table import Table
from reinforge.learner import Learner, Objective
from reinforge.policy import Network

# Gathering this many minibatches at once costs little more than gathering one.
_GATHERED_TOGETHER = 16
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

    def sequences(self, learner: Learner, critic: bool = True) -> Sequences:
        """Says what a minibatch holds. Without `critic`, it leaves out the inputs that only a critic sees."""
        policy = learner.policy
        recurrent = policy.body.memory is not None
        learner.reserve(["weight", "discount", "position", "burned", "bootstrap_mask"])
        return Sequences(
            inputs=[*policy.connectors.stored_spaces, *(policy.spec.critic_spaces if critic else ())],
            outputs=[*policy.head.by_leaf, *(["mask"] if policy.spec.agent.mask else ())],
            rewards=learner.rewards,
            gamma=self.gamma,
            length=policy.window,
            recurrent=recurrent,
            burn_in=self.burn_in * recurrent,
        )

    def source(self, learner: Learner, sequences: Sequences) -> "BatchSource":
        """Returns the replay buffer or the dataset from which such minibatches are sampled."""
        raise NotImplementedError


class Bootstrapping(ReplayAlgorithm):
    """The settings of an algorithm that learns values by bootstrapping from stored transitions."""

    fixes_distribution: ClassVar[bool] = True

    n_step: Count = 1
    """The number of rewards that a target sums before it bootstraps."""
    tau: float = Field(0.005, gt=0, le=1)
    """The fraction by which target networks move toward the online networks. With 1, they become copies."""
    target_update_every: Count = 1
    """The number of gradient steps between moves of the target networks."""

    def sequences(self, learner: Learner, critic: bool = True) -> Sequences:
        return replace(super().sequences(learner, critic), n_step=self.n_step)


class BatchSource:
    """The stored rows that an objective samples from: a replay buffer or a dataset."""

    table: Table
    sampler: UniformSampler
    held_out: Array = np.zeros(0, np.int64)
    """The rows that are kept out of training, for a validation loss."""

    def __init__(self, sequences: Sequences) -> None:
        self.sequences = sequences
        # It is counted here because setting an attribute of an `nn.Module` is slow.
        self.minibatches_used = 0

    def receive(self, table: Table) -> int:
        """Takes an iteration's table, and returns the number of gradient steps to take now."""
        raise NotImplementedError


class ReplayObjective(Objective):
    """An objective that learns from sampled sequences. A subclass adds `learn`."""

    def __init__(self, learner: Learner, source: BatchSource, minibatch_size: int) -> None:
        super().__init__(learner)
        self.source = source
        self._batch = max(learner.shard(minibatch_size) // source.sequences.length, 1)

    @property
    def updates(self) -> int:
        """The number of minibatches that it has learned from."""
        return self.source.minibatches_used

    def learn(self, minibatch: Arrays) -> Array | None:
        """Takes the gradient steps for one minibatch. It may return each step's TD error, to update priorities."""
        raise NotImplementedError

    def update(self, table: Table) -> None:
        source, size = self.source, self._batch
        due = source.receive(table)
        for done in range(0, due, _GATHERED_TOGETHER):
            rows, weights = source.sampler.draw(min(due - done, _GATHERED_TOGETHER), size)
            columns = source.sequences(source.table, rows.ravel())
            if weights is not None:
                columns["weight"] = weights.reshape(1, -1)
            valid, columns = columns["valid"], self.learner.uploaded(columns)
            for index, starts in enumerate(rows):
                own = slice(index * size, (index + 1) * size)
                minibatch = {name: column[:, own] for name, column in columns.items()}
                errors = self.learn(minibatch)
                source.minibatches_used += 1
                if errors is not None and weights is not None:
                    source.sampler.learned(starts, torch.as_tensor(errors).numpy(force=True), valid[:, own])
        self.learner.log("updates", self.updates)
        if len(source.held_out):
            self._validate()

    def _validate(self) -> None:
        """Logs the losses on held-out rows. They are the same rows each time, so that the figures can be compared."""
        source = self.source
        rows = np.random.default_rng(0).choice(source.held_out, _VALIDATION_STEPS // source.sequences.length + 1)
        minibatch = source.sequences(source.table, rows)
        losses = {it.prefix: it.measure(minibatch) for it in self.learner.minimizers}
        for prefix, loss in (losses | {"": sum(losses.values())}).items():
            self.learner.log(f"validation_{prefix}loss", loss)

    def get_extra_state(self) -> int:
        return self.updates

    def set_extra_state(self, state: int) -> None:
        self.source.minibatches_used = state
