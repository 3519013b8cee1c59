"""A custom off-policy algorithm in one file: an actor-critic that learns from replay, with importance weights.

    reinforge train CartPole-v1 --algorithm examples.replayed_actor_critic:ReplayedActorCritic

It is one-step V-trace (Espeholt et al. 2018) on a replay buffer. Reinforge saves the buffer, and divides it among
several learners.
"""

import torch
from torch import nn

import reinforge as rf


class ReplayedActorCritic(rf.Algorithm):
    """Weights each replayed step by how likely its action is now, relative to when it was taken."""

    takes_stale_rows = True

    learning_rate: float | rf.Schedule = 1e-3
    rollout_length: int = 16
    minibatch_size: int = 128
    replay_capacity: int = 10_000
    updates: int = 4
    """The number of gradient steps after each rollout."""

    def build(self, learner):
        return ReplayedObjective(self, learner)


class ReplayedObjective(rf.Objective):
    def __init__(self, settings, learner):
        super().__init__(learner)
        self.settings = settings
        # The buffer keeps the policy's inputs and actions by itself. Any other column must be named.
        self.replay = learner.replay_buffer(settings.replay_capacity, ["log_prob"])
        self.critic = self.policy.new_critic_body()
        self.output = nn.Linear(self.critic.size, 1)
        modules, norm = [self.policy, self.critic, self.output], settings.max_grad_norm
        self.minimize = learner.minimizer(self.loss, modules, settings.learning_rate, max_grad_norm=norm)

    def loss(self, minibatch):
        batch = rf.Batch(minibatch, self.policy)
        value = self.output(batch.now(self.critic, critic=True))[..., 0]
        log_prob = batch.distribution.log_prob(minibatch)
        with torch.no_grad():
            target = batch.target(self.output(batch.bootstrap(self.critic, critic=True))[..., 0])
            weight = (log_prob - minibatch["log_prob"]).clamp(max=0).exp()
        error = target - value
        loss = batch.mean(weight * (0.5 * error.square() - error.detach() * log_prob))
        return loss, {"value": batch.mean(value), "importance_weight": batch.mean(weight)}

    def update(self, table):
        self.replay.add(table)
        minibatches = self.replay.sample(self.settings.minibatch_size, self.settings.updates)
        self.learner.minimize(minibatches, self.minimize)
