"""Makes minibatches: by splitting a rollout, or by sampling from a replay buffer or a dataset."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reinforge.capture.named import power_of_two
from reinforge.data.replay import Sequences, UniformSampler
from reinforge.data.table import Table, split_evenly_padded
from reinforge.learner.stacks import Learned, Minibatches, Stack, learned_of
from reinforge.policy import NetworkPolicy
from reinforge.spaces.leaves import Array, Arrays
from reinforge.spaces.ragged import all_padded

MEMORIES = "memory", "critic_memory"
# Gathering this many minibatches at once costs little more than gathering one.
_GATHERED_TOGETHER = 16


def uploaded(columns: Arrays, device: torch.device) -> dict[str, Any]:
    """Returns the columns as tensors on a GPU, and otherwise as they are."""
    if device.type == "cpu":
        return columns
    return {name: torch.tensor(column, device=device) for name, column in all_padded(columns).items()}


Splitter = Callable[[Table, list[str], int, Callable[[int], Array]], Stack]
"""Returns a rollout's minibatches, given the table, the columns, their size, and a function that orders n sequences."""


def by_sequence(rollout: Table, wanted: Array, length: int) -> Splitter:
    """Cuts the `wanted` rows into sequences, and returns the splitter for minibatches [length, batch] of them."""
    index, valid = rollout.partition(wanted, length)

    def split(table: Table, names: list[str], size: int, ordered: Callable[[int], Array]) -> Stack:
        place, real = places(len(index), size // length, ordered)
        is_valid = valid.take(place, 0) & real[..., None]
        return gathered(table, names, index.take(place, 0).swapaxes(1, 2), is_valid.swapaxes(1, 2))

    return split


def places(count: int, size: int, ordered: Callable[[int], Array]) -> tuple[Array, Array]:
    """Spreads `count` items over minibatches of `size`. Returns their indices, and which are not padding."""
    # A rollout smaller than one minibatch is padded to a power of two, so that few shapes need capturing.
    place, real = split_evenly_padded(count, min(max(size, 1), power_of_two(count)))
    return ordered(count).take(place), real


def gathered(table: Table, names: list[str], index: Array, valid: Array) -> Stack:
    """Returns the minibatches whose rows are [minibatches, length, batch], each with the memory at its start."""
    memories = [name for name in MEMORIES if name in table.columns]
    first = table[names[0]]
    if isinstance(first, Tensor):
        rows = torch.tensor(index.copy(), device=first.device)
        steps = {name: table[name][rows] for name in names}
        starts = {name: table[name][rows[:, 0]] for name in memories}
        return Stack(steps | starts | {"valid": torch.tensor(valid.copy(), device=first.device)})
    return Stack(table.gather(names, index) | table.gather(memories, index[:, 0]) | {"valid": valid})


def sequences_for(
    policy: NetworkPolicy,
    columns: Iterable[str],
    rewards: Callable[[Table, Array, Array | None], Array],
    gamma: float,
    n_step: int,
    burn_in: int,
    critic: bool,
) -> Sequences:
    """Returns the description of the sequences that are sampled for this policy, with these further `columns`."""
    recurrent = policy.body.memory is not None
    inputs = list(policy.connectors.stored_spaces)
    if critic:
        inputs += policy.spec.critic_spaces
    outputs = list(policy.head.by_leaf)
    if policy.spec.agent.mask:
        outputs.append("mask")
    return Sequences(
        inputs=inputs,
        outputs=[*outputs, *columns],
        rewards=rewards,
        gamma=gamma,
        n_step=n_step,
        length=policy.window,
        recurrent=recurrent,
        burn_in=burn_in if recurrent else 0,
    )


class Samples:
    """Draws minibatches from stored rows. `learners` is the number of learners that each draw their share."""

    def __init__(
        self, table: Table, sampler: UniformSampler, sequences: Sequences, device: torch.device, learners: int
    ) -> None:
        self.table = table
        self.sampler = sampler
        self.sequences = sequences
        self._device = device
        self._learners = learners

    def sample(self, size: int, count: int = 1) -> Minibatches:
        """Returns an iterator of `count` minibatches of `size` steps each."""
        batch = max(-(-size // self._learners) // self.sequences.length, 1)
        counts = (min(count - done, _GATHERED_TOGETHER) for done in range(0, count, _GATHERED_TOGETHER))
        return Minibatches(self._draw(together, batch) for together in counts)

    def _draw(self, count: int, batch: int) -> Stack:
        rows, weights = self.sampler.draw(count, batch)
        columns = self.sequences(self.table, rows.ravel())

        def stacked(column: Any) -> Any:
            return column.reshape(len(column), count, batch, *column.shape[2:]).swapaxes(0, 1)

        learned: list[Learned] | None = None
        if weights is not None:
            columns["weight"] = weights.reshape(1, -1)
            learned = [partial(self._learned, *own) for own in zip(rows, stacked(columns["valid"]), strict=True)]
        return Stack({name: stacked(column) for name, column in uploaded(columns, self._device).items()}, learned)

    def _learned(self, starts: Array, valid: Array, errors: Array | Tensor) -> None:
        # Any further sequences are demonstrations, which have no priorities.
        own = torch.as_tensor(errors).numpy(force=True)[..., : len(starts)]
        self.sampler.learned(starts, np.abs(own), valid)

    def update_priorities(self, minibatch: Mapping[str, Any], errors: Array | Tensor) -> None:
        """Sets the priorities of a minibatch's steps from their errors [length, batch], if replay is prioritised."""
        learned = learned_of(minibatch)
        if learned:
            learned(errors)
