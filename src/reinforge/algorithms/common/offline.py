"""What the offline algorithms share. They learn from a dataset alone."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar, Self

import numpy as np
from pydantic import model_validator
from torch import Tensor

from reinforge.algorithms.common.sampling import BatchSource, ReplayAlgorithm
from reinforge.core.errors import TrainingError
from reinforge.core.settings import Count
from reinforge.data.replay import Sequences
from reinforge.data.replay.sampling import SubsetSampler
from reinforge.data.table import Table
from reinforge.learner import Learner
from reinforge.learner.batch import Batch
from reinforge.learner.minibatches import Samples
from reinforge.spaces.leaves import Array, Arrays

_HIGHEST_WEIGHT = 100
_DIVERGED_BEYOND = 3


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


class ValueLimit:
    """Knows the largest return that the dataset's rewards add up to, and stops a run whose values are far beyond it."""

    def __init__(self, learner: Learner, gamma: float) -> None:
        assert learner.dataset is not None
        table = learner.dataset.table
        self._learner = learner
        self._gamma = gamma
        self._rewards = np.array([table["reward"].min(), table["reward"].max()])
        is_cut = (~table.trainable & ~table["terminated"]).any()
        longest = np.inf if is_cut else np.bincount(table["stream"]).max()
        self._horizon = 1 / (1 - gamma) if gamma < 1 else float(longest)
        self.lacks_finals = not np.isnan(table["last_reward"]).all()
        """Whether episodes are cut off without the observation that followed."""

    @property
    def largest_return(self) -> float:
        reward = float(np.abs(self._learner.policy.connectors.shape_reward(self._rewards)).max())
        return reward * self._horizon if reward else 0

    def check(self, value: float) -> None:
        """Raises if this mean value is far beyond any return that the dataset allows."""
        largest = self.largest_return
        # A new network's values are about one unit, and CQL's penalty raises them by up to its weight in each step.
        slack = self._learner.policy.reward_scale * max(1, getattr(self._learner.objective, "value_bonus", 0))
        if abs(value) <= _DIVERGED_BEYOND * max(largest, slack * self._horizon):
            return
        advice = "Train anew with algorithm=marwil, which does not bootstrap, or with a lower algorithm.gamma."
        if self.lacks_finals:
            advice += " Or add the observation that followed each cut, in columns such as `next_obs_0`."
        raise TrainingError(
            f"the values have diverged: they average {value:.4g}, but with gamma={self._gamma:g} the dataset's rewards "
            f"add up to at most {largest:.4g}. They are bootstrapped from states or actions that the "
            f"data says too little about. {advice}"
        )


def advantage_weights(advantage: Tensor, beta: Tensor, batch: Batch) -> Tensor:
    """Returns exp(beta * A / rms(A)), capped (Wang et al. 2018, section 6.1).

    Dividing by the root mean square makes beta independent of the scale of the rewards.
    """
    scale = (batch.mean(advantage.square()) + 1e-12).sqrt()
    return (beta * advantage / scale).exp().clamp(max=_HIGHEST_WEIGHT).detach()
