"""Generative Adversarial Imitation Learning (Ho and Ermon 2016), with PPO."""

from typing import ClassVar, Self

import numpy as np
import torch
from pydantic import model_validator
from torch import Tensor, nn
from torch.nn import functional

from reinforge.algorithms.common.learned_reward import LearnedReward
from reinforge.algorithms.ppo import PPO
from reinforge.capture.named import Tensors, masked_mean
from reinforge.core.registry import register
from reinforge.core.schedules import Rate
from reinforge.data.table import Table
from reinforge.learner import Learner
from reinforge.spaces.leaves import Array

_EXPERT = "expert/"


@register("algorithm", "gail")
class GAIL(PPO):
    """PPO that is rewarded for steps which a discriminator takes for the dataset's. The env's reward is only logged."""

    reads_dataset: ClassVar[bool] = True
    reads_rewards: ClassVar[bool] = False

    scale_rewards: bool = False
    normalize_values: bool | None = True
    discriminator_learning_rate: Rate = 1e-3
    """The learning rate of the discriminator, which takes one pass over each rollout."""

    @model_validator(mode="after")
    def _ignores_rewards(self) -> Self:
        self.refuse_changed(["curiosity", "scale_rewards"], "does not apply to GAIL, which makes its own reward")
        return self

    def build_reward_model(self, learner: Learner) -> "Discriminator":
        return Discriminator(self, learner)


class Discriminator(LearnedReward):
    """Learns to tell the dataset's steps from the policy's, and replaces the env's reward by its verdict."""

    def __init__(self, settings: GAIL, learner: Learner) -> None:
        super().__init__(learner)
        self.features = self.network(32)
        self.judge = nn.Sequential(nn.Linear(32 + learner.policy.head.encoded_size, 64), nn.ReLU(), nn.Linear(64, 1))
        rate = settings.discriminator_learning_rate
        self.minimize = learner.minimizer(self.loss, [self.features, self.judge], rate, name="discriminator")

    def logit(self, minibatch: Tensors) -> Tensor:
        """Returns the logit of the probability D that each step is the expert's."""
        seen = self.features(self.observations(minibatch, 0))
        action = self.learner.policy.head.encode(minibatch)
        logit: Tensor = self.judge(torch.cat([seen, action], -1))
        return logit.squeeze(-1)

    def score(self, minibatch: Tensors) -> Tensor:
        """Returns the reward -log(1 - D)."""
        return functional.softplus(self.logit(minibatch))

    def loss(self, minibatch: Tensors) -> tuple[Tensor, Tensors]:
        expert = self.logit(
            {name.removeprefix(_EXPERT): column for name, column in minibatch.items() if name.startswith(_EXPERT)}
        )
        return masked_mean(self.score(minibatch) + functional.softplus(-expert), minibatch["valid"]), {}

    def _expert(self, rows: Array, count: int) -> dict[str, Array]:
        assert self.learner.dataset is not None
        drawn = self.gather(self.learner.dataset.table, self.learner.random.choice(rows, count))
        return {_EXPERT + name: column for name, column in drawn.items()}

    def update(self, table: Table, rows: Array) -> None:
        assert self.learner.dataset is not None
        _, training, held_out = self.learner.dataset
        for index, minibatch in enumerate(self.minibatches(table, rows)):
            count = len(minibatch["valid"])
            if not index and len(held_out):
                self.learner.log("validation_loss", self.minimize.measure(minibatch | self._expert(held_out, count)))
            self.minimize(minibatch | self._expert(training, count))

    def reward(self, table: Table, rows: Array, from_env: Array) -> Array:
        scores = self.scores(table, rows)
        self.learner.log("discriminator_reward", float(np.mean(scores)))
        return scores
