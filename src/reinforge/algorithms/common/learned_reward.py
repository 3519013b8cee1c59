"""The base class of rewards that a network computes from a transition."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor, nn

from reinforge.capture.named import Tensors
from reinforge.data.table import Table, split_evenly_padded
from reinforge.learner import Learner, RewardModel
from reinforge.policy.networks.encoders import Encoder
from reinforge.spaces.leaves import Array, Arrays

_MINIBATCH = 64
_SCORED_TOGETHER = 256


class LearnedReward(RewardModel):
    """A reward that a network computes. A subclass adds `score`.

    Its minibatches hold the observations before and after each step, as [2, batch, ...], and the actions, as
    [batch, ...].
    """

    def __init__(self, learner: Learner) -> None:
        super().__init__(learner)
        self._score = learner.capture(lambda minibatch: {"score": self.score(minibatch)}, "learned reward")

    def network(self, outputs: int) -> nn.Sequential:
        """Builds an MLP on an encoder like the policy's. It takes the result of `observations`."""
        policy = self.learner.policy
        encoder = Encoder(policy.spec, policy.connectors.spaces, trust_code=True)
        layers = nn.Linear(encoder.size, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs)
        return nn.Sequential(encoder, *layers)

    def observations(self, minibatch: Tensors, row: int) -> Tensors:
        """Returns the normalised inputs [batch, ...] before each step if `row` is 0, or after it if `row` is 1."""
        connectors = self.learner.policy.connectors
        stored = {name: minibatch[name][row : row + 1] for name in connectors.stored_spaces}
        return {name: values[0] for name, values in connectors(stored).items()}

    def score(self, minibatch: Tensors) -> Tensor:
        """Returns a number [batch] for each step, from which its reward is made."""
        raise NotImplementedError

    def gather(self, table: Table, rows: Array) -> Arrays:
        """Returns the minibatch of the steps that start at these rows."""
        policy = self.learner.policy
        ends = np.stack([rows, table["next"][rows]])
        return table.gather(policy.connectors.stored_spaces, ends) | table.gather(policy.head.by_leaf, rows)

    def minibatches(self, table: Table, rows: Array) -> Iterator[Arrays]:
        """Yields minibatches that cover the rows once, in a random order."""
        shuffled = self.learner.random.permutation(rows)
        for place, real in zip(*split_evenly_padded(len(rows), _MINIBATCH), strict=True):
            yield self.gather(table, shuffled[place]) | {"valid": real}

    def scores(self, table: Table, rows: Array) -> Array:
        """Returns the `score` [rows] of the step that starts at each of these rows, without gradients."""
        scores = np.empty(len(rows), np.float32)
        for place in split_evenly_padded(len(rows), _SCORED_TOGETHER)[0]:
            scores[place] = self._score(self.gather(table, rows[place]))["score"]
        return scores
