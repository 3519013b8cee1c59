"""Twin Delayed DDPG (Fujimoto et al. 2018), and DDPG (Lillicrap et al. 2016) as its special case."""

from typing import Self

import torch
from pydantic import model_validator
from torch import Tensor, nn

from reinforge.algorithms.common.critics import Target
from reinforge.algorithms.common.off_policy import OffPolicy
from reinforge.algorithms.common.sampling import ReplayObjective
from reinforge.capture.named import Tensors
from reinforge.core.parts import ExplorationPart, Part
from reinforge.core.registry import register
from reinforge.core.schedules import Rate
from reinforge.core.settings import Count, NonNegative
from reinforge.learner import Learner
from reinforge.learner.batch import Batch
from reinforge.learner.minimizer import Minimizer
from reinforge.policy.critics import Critics
from reinforge.policy.networks.body import Body
from reinforge.policy.networks.continuous import Deterministic
from reinforge.policy.policy import DeployedCritic
from reinforge.policy.values import action_critic
from reinforge.spaces.leaves import Leaf


@register("algorithm", "td3")
class TD3(OffPolicy):
    """Twin delayed DDPG. It learns a deterministic policy from replay, by following the gradient of its critic."""

    learning_rate: Rate = 1e-3
    exploration: ExplorationPart = Part("exploration", "gaussian")
    target_update_every: Count = 1
    """The number of the actor's steps between moves of the target networks."""
    critics: Count = 2
    """The number of critics. The target takes the lowest of their values."""
    policy_delay: Count = 2
    """The number of the critics' steps for each step of the actor and the target networks."""
    target_noise: NonNegative = 0.2
    """The standard deviation of the noise on the target's action, whose bounds count as -1 and 1."""
    target_noise_clip: NonNegative = 0.5
    """The largest absolute value of the noise on the target's action."""

    def distribution_for(self, leaf: Leaf) -> Part:
        if not Deterministic.fits(leaf.space):
            raise self.misfit(leaf, "a Box with both bounds")
        return Part("distribution", "deterministic")

    @model_validator(mode="after")
    def _clips_noise(self) -> Self:
        if not self.target_noise:
            self.refuse_changed(["target_noise_clip"], "applies only with target_noise")
        return self

    def build(self, learner: Learner) -> "TD3Objective":
        return TD3Objective(self, learner)


@register("algorithm", "ddpg")
class DDPG(TD3):
    """TD3 with one critic, no delay and no noise on the target."""

    critics: Count = 1
    policy_delay: Count = 1
    target_noise: NonNegative = 0.0


class TD3Objective(ReplayObjective):
    """Steps the critics on every minibatch, and the actor and the targets on every `policy_delay`-th."""

    def __init__(self, settings: TD3, learner: Learner) -> None:
        super().__init__(learner, settings.source(learner), settings.minibatch_size)
        self._settings = settings
        policy = learner.policy
        self.critics = Critics(policy, settings.critics)
        online = nn.ModuleList([policy.body, policy.head, self.critics])
        self.target = Target(online, settings.tau, settings.target_update_every)
        rate = settings.learning_rate
        norm = settings.max_grad_norm
        self.train_critics = learner.minimizer(
            self.critic_loss, [self.critics], rate, max_grad_norm=norm, name="critic"
        )
        self.train_actor = learner.minimizer(
            self.actor_loss, [policy], rate, max_grad_norm=norm, name="actor", after=self.target.follow
        )

    @torch.no_grad()
    def smoothed_target(self, batch: Batch) -> Tensor:
        """Returns r + gamma^n * min Q'(s', pi'(s') + clipped noise) (algorithm 1)."""
        body, head, critics = self.target.network
        assert isinstance(body, Body) and isinstance(critics, Critics)
        scale = self._settings.target_noise
        limit = self._settings.target_noise_clip
        action = {
            name: best + (scale * self.learner.noise.normal(best.shape)).clamp(-limit, limit)
            for name, best in head(batch.bootstrap(body), None).mode().items()
        }
        return batch.target(critics(batch.bootstrap(critics.body, critic=True), action).amin(0))

    def deployed_critic(self) -> DeployedCritic:
        return action_critic(self.critics)

    def critic_loss(self, minibatch: Tensors) -> tuple[Tensor, Tensors]:
        batch = Batch(minibatch, self.policy)
        values = self.critics(batch.now(self.critics.body, critic=True), minibatch)
        error = (values - self.smoothed_target(batch)).squeeze(-1)
        results = {"q_value": batch.mean(values.mean((0, -1))), "error": error.abs().mean(0)}
        return batch.weighted_mean(error.square().sum(0)), results

    def actor_loss(self, minibatch: Tensors) -> tuple[Tensor, Tensors]:
        batch = Batch(minibatch, self.policy)
        with torch.no_grad():
            features = batch.now(self.critics.body, critic=True)
        action = self.policy.head(batch.now(self.policy.body), None).mode()
        with self.critics.judging():
            return -batch.mean(self.critics(features, action, count=1)[0, ..., 0]), {}

    def minimizers_of(self, update: int) -> tuple[Minimizer, ...]:
        if update % self._settings.policy_delay == 0:
            return self.train_critics, self.train_actor
        return (self.train_critics,)
