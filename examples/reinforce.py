"""A custom algorithm in one file: REINFORCE (Williams 1992).

    reinforge train CartPole-v1 --algorithm examples.reinforce:Reinforce cluster.learners=2

Reinforge supplies capture, action masks, memory, multiple policies and multiple learners, so none of them appears here.
"""

import numpy as np

import reinforge as rf


class Reinforce(rf.Algorithm):
    """Raises the probability of each action in proportion to the return that followed it within the rollout."""

    learning_rate: float | rf.Schedule = 5e-3
    rollout_length: int = 128
    minibatch_size: int = 1024

    def build(self, learner):
        return ReinforceObjective(self, learner)


class ReinforceObjective(rf.Objective):
    def __init__(self, settings, learner):
        super().__init__(learner)
        self.settings = settings
        rate, norm = settings.learning_rate, settings.max_grad_norm
        self.minimize = learner.minimizer(self.loss, [self.policy], rate, max_grad_norm=norm)

    def loss(self, minibatch):
        # The minibatch holds both the policy's inputs and its initial memory.
        distribution, _ = self.policy(minibatch, minibatch)
        valid = minibatch["valid"]  # False on padding.
        loss = -(distribution.log_prob(minibatch) * minibatch["to_go"] * valid).sum() / valid.sum()
        return loss, {"entropy": (distribution.entropy(minibatch) * valid).sum() / valid.sum()}

    def update(self, table):
        # Sums the discounted rewards backwards. table["next"] is the index of the same trajectory's next row.
        rows, to_go = np.flatnonzero(table.trainable), np.zeros(len(table), np.float32)
        for row, reward in zip(rows[::-1], self.learner.rewards(table, rows)[::-1], strict=True):
            to_go[row] = reward + self.settings.gamma * to_go[table["next"][row]]
        table["to_go"] = self.learner.standardized(to_go, to_go[rows])
        for minibatches in self.learner.epochs(table, ["to_go"], self.settings.minibatch_size):
            self.learner.minimize(minibatches, self.minimize)
