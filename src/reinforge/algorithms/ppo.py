"""Proximal Policy Optimization (Schulman et al. 2017)."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from reinforge.algorithms.common.clipping import clipped_surrogate, value_error
from reinforge.algorithms.common.on_policy import ActorCritic, OnPolicy
from reinforge.capture.named import Tensors, masked_mean
from reinforge.core.errors import SettingsError
from reinforge.core.parts import Function
from reinforge.core.registry import register
from reinforge.core.schedules import Rate, Schedule, start_of
from reinforge.core.settings import Count, Fraction, Positive
from reinforge.data.table import Table
from reinforge.learner import Learner, Objective
from reinforge.learner.mirror import with_mirrored_rows


@register("algorithm", "ppo")
class PPO(OnPolicy):
    """Proximal policy optimisation. It takes several epochs on each rollout, and stays near the policy that collected
    it.
    """

    default_num_envs: ClassVar[int] = 16

    # These defaults are for continuous actions. `task_defaults.py` has the others.
    learning_rate: Rate = Schedule(start=7e-4, end=0)
    """The learning rate of the optimiser. PPO's starts at 0.0015 for discrete actions, and at 0.00025 for images."""
    gamma: Fraction = 0.995
    """The discount factor, applied at each of an agent's own steps. PPO's is 0.99 for images."""
    rollout_length: Count = 128
    """The number of steps that each env takes between updates. PPO's envs take 2,048 together, or 1,024 for discrete
    actions or images.
    """
    minibatch_size: Count = 256
    """The number of rows in one gradient step, with the padding of sequences. PPO's grows to 1/16 of a rollout."""
    entropy_coef: Rate = 0.0
    """The weight of the entropy bonus. PPO's is 0.003 for discrete actions, and 0.01 for images."""
    epochs: Count = 10
    """The number of passes over each rollout. PPO makes 8 for discrete actions, and 4 for images."""
    clip_range: Rate = 0.2
    """How far an action's probability ratio may move from 1 before its gradient stops."""
    value_clip_range: Rate | None = None
    """How far the critic's value may move in one update before its gradient stops, in the critic's own units."""
    dual_clip: float | None = Field(None, gt=1)
    """A cap on the probability ratio of an action whose advantage is negative."""
    target_kl: Positive | None = None
    """An update ends early once an epoch's mean KL divergence from the collecting policy exceeds this."""
    desired_kl: Positive | None = None
    """The learning rate adapts, so that each update's mean KL divergence stays near this. 0.01 is usual."""
    mirror: Function | None = None
    """A function `(observations, actions) -> (observations, actions)` that mirrors a batch. PPO learns from both."""
    joint_ratio: bool = False
    """Whether the agents of a policy that act in one step share one probability ratio, their product, as in JRPO."""
    kl_coef: Rate = 0.02
    """The weight of the penalty on a language model's KL divergence from the model that it started as."""
    microbatch_size: Count = 16
    """The number of episodes that go through a language model at once. Their gradients add up to a minibatch's."""

    @property
    def trains_agents_as_team(self) -> bool:
        return self.joint_ratio

    def check_run(self, steps: int, num_envs: int) -> None:
        super().check_run(steps, num_envs)
        is_given = "learning_rate" in self.model_fields_set
        if self.desired_kl and is_given and (isinstance(self.learning_rate, Schedule) or not self.learning_rate):
            raise SettingsError(
                "algorithm.learning_rate: with desired_kl it is only the start, so give a number above 0"
            )

    def build(self, learner: Learner) -> Objective[Any]:
        return PPOObjective(self, learner)


def team_sums(values: Tensor, minibatch: Tensors) -> Tensor:
    """Returns for each step [length, batch] the sum over the agents that acted together with it."""
    team = minibatch["team"].flatten()
    values = torch.where(minibatch["valid"], values, 0.0)
    return torch.zeros_like(values).flatten().scatter_add(0, team, values.flatten()).gather(0, team).view_as(values)


class PPOObjective(ActorCritic):
    """Minimises the clipped policy loss plus the critic's error, less an entropy bonus."""

    _settings: PPO

    def __init__(self, settings: PPO, learner: Learner) -> None:
        super().__init__(settings, learner)
        self.clip_range = learner.schedule("clip_range", settings.clip_range)
        self.value_clip_range: Tensor | None = None
        if settings.value_clip_range is not None:
            self.value_clip_range = learner.schedule("value_clip_range", settings.value_clip_range)
        self._report_kl: Callable[[float], None] | None = None
        if settings.desired_kl:
            self._report_kl = learner.adapt_rate(self.minimize, start_of(settings.learning_rate), settings.desired_kl)
        if settings.mirror:
            learner.mirror_with(settings.mirror)

    def loss(self, minibatch: Tensors) -> tuple[Tensor, Tensors]:
        if self._settings.mirror:
            minibatch = with_mirrored_rows(minibatch)
        valid = minibatch["valid"]
        # The policy did not choose the mirrored actions, so they say nothing of how far it has moved.
        original = minibatch.get("original", valid)
        distribution, features = self.evaluate(minibatch)
        value = self.value_of(features)
        log_ratio = distribution.log_prob(minibatch) - minibatch["log_prob"]
        advantage = minibatch["advantage"]
        if self._settings.joint_ratio:
            members = team_sums(torch.ones_like(advantage), minibatch).clamp(min=1)
            log_ratio = team_sums(log_ratio, minibatch)
            advantage = team_sums(advantage, minibatch) / members
        # The clamp keeps exp finite. An infinite ratio times a zero gradient would be NaN.
        log_ratio = log_ratio.clamp(max=20)
        surrogate = clipped_surrogate(log_ratio, advantage, self.clip_range, self._settings.dual_clip)
        policy_loss = masked_mean(surrogate, valid)
        error = value_error(value, minibatch["value"], minibatch["target"], self.value_clip_range)
        value_loss = masked_mean(error, valid)
        entropy = masked_mean(distribution.entropy(minibatch), original)
        with torch.no_grad():
            moved = log_ratio.exp() - 1
            kl = masked_mean(moved - log_ratio, original)
            clip_fraction = masked_mean((moved.abs() > self.clip_range).float(), original)
        loss = policy_loss + self.value_coef * value_loss - self.entropy_coef * entropy
        results = {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "kl": kl,
            "clip_fraction": clip_fraction,
        }
        return self.with_demands(loss, results, minibatch, distribution, features)

    def update(self, table: Table) -> None:
        done = 0
        all_steps = 0
        limit = self._settings.target_kl
        for minibatches in self.epochs(table, self._settings.epochs):
            steps = self.learner.minimize(minibatches, self.minimize)
            done += 1
            all_steps += steps
            if limit is not None and self.minimize.latest("kl", steps) > limit:
                break
        self.learner.log("epochs", done)
        if self._report_kl and all_steps:
            self._report_kl(self.minimize.latest("kl", all_steps))
