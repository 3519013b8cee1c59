"""What the offline algorithms share. They learn from a dataset alone."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar, Self

import numpy as np
from pydantic import model_validator
from torch import Tensor

from reinforge.algorithms.common.sampling import BatchSource, ReplayAlgorithm
from reinforge.core.settings import Count
from reinforge.core.spaces import Array, Arrays
from reinforge.data.replay import Sequences
from reinforge.data.replay.sampling import SubsetSampler
from reinforge.data.table import Table
from reinforge.learner import Learner
from reinforge.learner.batch import Batch
from reinforge.learner.minibatches import Samples

_HIGHEST_WEIGHT = 100


class Offline(ReplayAlgorithm):
    """The settings of an algorithm whose steps are gradient steps on a dataset."""

    reads_dataset: ClassVar[bool] = True
    offline: ClassVar[bool] = True
    default_num_envs: ClassVar[int] = 8

    rollout_length: Count = 250
    """The number of gradient steps in one iteration."""

    @model_validator(mode="after")
    def _collects_nothing(self) -> Self:
        self.refuse_changed(["exploration", "curiosity"], "does not apply to learning from a dataset")
        return self

    def source(self, learner: Learner, columns: Sequence[str] = (), critic: bool = True) -> BatchSource:
        return DatasetSource(learner, learner.sequences(columns, self.reward_steps, self.burn_in, critic))


class _WithLastSteps(Sequences):
    """Counts a step without a successor as valid too, which suits a loss that does not bootstrap."""

    def __call__(self, table: Table, start: Array) -> Arrays:
        columns = super().__call__(table, start)
        moved = columns["valid"]
        is_reached = np.concatenate([np.ones_like(moved[:1]), moved[:-1]])
        columns["valid"] = moved | (is_reached & ~np.isnan(columns.pop("last_reward")))
        return columns


class DatasetSource(BatchSource):
    """Samples from the dataset's training rows, and asks for one gradient step for each step of the run."""

    def __init__(self, learner: Learner, sequences: Sequences, last_steps: bool = False) -> None:
        """`last_steps` adds the last step of each episode that was cut off without a final observation."""
        assert learner.dataset is not None
        self._learner = learner
        table, training, self.held_out = learner.dataset
        if last_steps:
            following = table["next"][training]
            training = np.append(training, following[~np.isnan(table["last_reward"][following])])
            sequences = replace(_WithLastSteps(**vars(sequences)), outputs=[*sequences.outputs, "last_reward"])
        sampler = SubsetSampler(table, learner.random, training)
        super().__init__(Samples(table, sampler, sequences, learner.policy.device, learner.learners))

    def receive(self, table: Table) -> int:
        return self._learner.progress.steps - self._learner.progress.before


def advantage_weights(advantage: Tensor, beta: Tensor, batch: Batch) -> Tensor:
    """Returns exp(beta * A / rms(A)), capped (Wang et al. 2018, section 6.1).

    Dividing by the root mean square makes beta independent of the scale of the rewards.
    """
    scale = (batch.mean(advantage.square()) + 1e-12).sqrt()
    return (beta * advantage / scale).exp().clamp(max=_HIGHEST_WEIGHT).detach()
