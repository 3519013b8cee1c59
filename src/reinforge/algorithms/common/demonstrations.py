"""Fills half of each minibatch from a dataset, as RLPD does (Ball et al. 2023)."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reinforge.data.replay.sampling import SubsetSampler
from reinforge.learner import Learner
from reinforge.learner.minibatches import Sampled, Samples
from reinforge.spaces.leaves import Array

DEMONSTRATED = "demonstrated"
"""The column [1, batch] that is true for the sequences from the dataset."""


def _joined(first: Any, second: Any) -> Any:
    """Joins two columns [time, batch, ...], which are tensors on a GPU."""
    if isinstance(first, Tensor):
        return torch.cat([first, torch.as_tensor(second).to(first)], 1)
    return np.concatenate([first, second], 1, dtype=first.dtype)


class Demonstrations:
    """Samples from a replay buffer and from the learner's dataset together."""

    def __init__(self, replay: Samples, learner: Learner) -> None:
        assert learner.dataset is not None
        table, rows, _ = learner.dataset
        self._replay = replay
        self._policy = learner.policy
        # Demonstrations reach their own goals, so hindsight leaves them as they are.
        outputs = [name for name in replay.sequences.outputs if name in table.columns]
        sequences = replace(replay.sequences, outputs=outputs, hindsight=None)
        sampler = SubsetSampler(table, learner.random, rows)
        self._dataset = Samples(table, sampler, sequences, learner.policy.device, learner.learners)

    def _filler(self, name: str, like: Any, batch: int) -> Array:
        """Returns what stands for a column that only rollouts have."""
        shape = (like.shape[0], batch, *like.shape[2:])
        if name == "memory":
            return np.broadcast_to(self._policy.initial_memory()["memory"].numpy(force=True), shape).copy()
        return np.full(shape, name == "weight")

    def sample(self, size: int, count: int) -> Iterator[Sampled]:
        """Yields `count` minibatches of `size` steps each, whose first sequences are the buffer's."""
        half = max(size // 2, 1)
        for own, shown in zip(self._replay.sample(half, count), self._dataset.sample(half, count), strict=False):
            batch = len(shown.starts)
            for name, column in own.items():
                if name not in shown:
                    shown[name] = self._filler(name, column, batch)
                own[name] = _joined(column, shown[name])
            own[DEMONSTRATED] = np.arange(len(own.starts) + batch)[None] >= len(own.starts)
            yield own
