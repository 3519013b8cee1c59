"""Fills half of each minibatch from a dataset, as RLPD does (Ball et al. 2023)."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reinforge.data.replay.sampling import SubsetSampler
from reinforge.learner import Learner
from reinforge.learner.minibatches import Samples
from reinforge.learner.stacks import Minibatches, Stack
from reinforge.spaces.leaves import Array

DEMONSTRATED = "demonstrated"
"""The column [1, batch] that is true for the sequences from the dataset."""


def _joined(first: Any, second: Any) -> Any:
    """Joins two columns [minibatches, time, batch, ...], which are tensors on a GPU."""
    if not isinstance(first, Tensor):
        return np.concatenate([first, second], 2, dtype=first.dtype)
    # There, sets and texts have been padded already, each column to its own longest.
    batch = first.shape[2]
    items = map(max, first.shape[3:], second.shape[3:])
    joined = first.new_zeros((*first.shape[:2], batch + second.shape[2], *items))
    for target, column in ((joined[:, :, :batch], first), (joined[:, :, batch:], torch.as_tensor(second))):
        target[tuple(map(slice, column.shape))].copy_(column)
    return joined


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
        shape = (*like.shape[:2], batch, *like.shape[3:])
        if name == "memory":
            return np.broadcast_to(self._policy.initial_memory()["memory"].numpy(force=True), shape).copy()
        return np.full(shape, name == "weight")

    def _together(self, own: Stack, shown: Stack) -> Stack:
        replayed = own.columns["valid"].shape[2]
        batch = shown.columns["valid"].shape[2]
        columns = {}
        for name, column in own.columns.items():
            if name not in shown.columns:
                shown.columns[name] = self._filler(name, column, batch)
            columns[name] = _joined(column, shown.columns[name])
        columns[DEMONSTRATED] = np.tile(np.arange(replayed + batch) >= replayed, (len(own), 1, 1))
        return Stack(columns, own.learned)

    def sample(self, size: int, count: int) -> Minibatches:
        """Returns `count` minibatches of `size` steps each, whose first sequences are the buffer's."""
        half = max(size // 2, 1)
        own = self._replay.sample(half, count)
        shown = self._dataset.sample(half, count)
        return Minibatches(map(self._together, own.stacks(), shown.stacks()))
