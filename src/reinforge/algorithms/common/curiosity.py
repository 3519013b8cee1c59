"""Intrinsic rewards: Random Network Distillation (Burda et al. 2019) and the Intrinsic Curiosity Module (Pathak et al.
2017).
"""

from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import BeforeValidator
from torch import Tensor, nn

from reinforge.algorithms.common.learned_reward import LearnedReward
from reinforge.capture.named import Tensors, masked_mean
from reinforge.core.schedules import Rate, Schedule
from reinforge.core.settings import Count, Settings
from reinforge.data.table import Table
from reinforge.learner import Learner, Minimizer
from reinforge.policy.networks.distributions import Choice
from reinforge.policy.statistics import RunningMeanStd
from reinforge.spaces.leaves import Array

# Early prediction errors are so large that a scale over the whole run would hide all later ones.
_RECENT_ROWS = 1000


class Curiosity(Settings):
    """An intrinsic reward for novelty. It is added to the env's reward for learning, and not to the logged return."""

    name: Literal["rnd", "icm"] = "rnd"
    """`rnd` pays for the error in predicting a random network's output. `icm` pays for a dynamics model's error."""
    coef: Rate = Schedule(start=0.1, end=0, until=0.8)
    """The size of the intrinsic reward: its root mean square over recent rollouts. It keeps that size even once nothing
    is new, so it should fall to 0.
    """
    learning_rate: Rate = 1e-3
    """The learning rate of the predictor."""
    features: Count = 32
    """The number of features that are predicted."""

    def build(self, learner: Learner) -> LearnedReward:
        if self.name == "rnd":
            return RND(self, learner)
        return ICM(self, learner)


def _by_name(given: Any) -> Any:
    return {"name": given} if isinstance(given, str) else given


AnyCuriosity = Annotated[Curiosity | None, BeforeValidator(_by_name)]


class Novelty(LearnedReward):
    """Rewards the error of a predictor, divided by the usual size of that error."""

    minimize: Minimizer

    def __init__(self, settings: Curiosity, learner: Learner) -> None:
        super().__init__(learner)
        self.errors = RunningMeanStd(horizon=_RECENT_ROWS)
        self._coef = learner.schedule("curiosity_coef", settings.coef)

    def loss(self, minibatch: Tensors) -> tuple[Tensor, Tensors]:
        return masked_mean(self.score(minibatch), minibatch["valid"]), {}

    def update(self, table: Table, rows: Array) -> None:
        self.errors.update(self.scores(table, rows))
        for minibatch in self.minibatches(table, rows):
            self.minimize(minibatch)

    def reward(self, table: Table, rows: Array, from_env: Array) -> Array:
        usual = float((self.errors.variance + self.errors.mean.square()).sqrt()) + 1e-12
        bonus: Array = self.scores(table, rows) * np.float32(float(self._coef) / usual)
        self.learner.log("intrinsic_reward", float(bonus.mean()))
        total: Array = from_env + bonus
        return total


class RND(Novelty):
    """RND. A predictor learns to match a fixed random network on the next observation."""

    def __init__(self, settings: Curiosity, learner: Learner) -> None:
        super().__init__(settings, learner)
        self.random = self.network(settings.features).requires_grad_(False)
        self.predictor = self.network(settings.features)
        self.minimize = learner.minimizer(self.loss, [self.predictor], settings.learning_rate, name="curiosity")

    def score(self, minibatch: Tensors) -> Tensor:
        outcome = self.observations(minibatch, 1)
        error: Tensor = self.predictor(outcome) - self.random(outcome)
        return error.square().mean(-1)


class ICM(Novelty):
    """ICM. Only the inverse model trains the features, so they leave out what the agent cannot affect."""

    def __init__(self, settings: Curiosity, learner: Learner) -> None:
        super().__init__(settings, learner)
        width = settings.features
        actions = learner.policy.head.encoded_size
        # Unbounded features would grow with the inverse loss, and their growth would look like prediction error.
        self.features = self.network(width).append(nn.LayerNorm(width, elementwise_affine=False))
        self.inverse = nn.Sequential(nn.Linear(2 * width, 64), nn.ReLU(), nn.Linear(64, actions))
        self.predictor = nn.Sequential(nn.Linear(width + actions, 64), nn.ReLU(), nn.Linear(64, width))
        modules: list[nn.Module] = [self.features, self.inverse, self.predictor]
        self.minimize = learner.minimizer(self.loss, modules, settings.learning_rate, name="curiosity")

    def _ends(self, minibatch: Tensors) -> tuple[Tensor, Tensor]:
        return self.features(self.observations(minibatch, 0)), self.features(self.observations(minibatch, 1))

    def _surprise(self, before: Tensor, after: Tensor, minibatch: Tensors) -> Tensor:
        predicted: Tensor = self.predictor(torch.cat([before.detach(), self.learner.policy.head.encode(minibatch)], -1))
        return (predicted - after.detach()).square().mean(-1)

    def score(self, minibatch: Tensors) -> Tensor:
        return self._surprise(*self._ends(minibatch), minibatch)

    def loss(self, minibatch: Tensors) -> tuple[Tensor, Tensors]:
        before, after = self._ends(minibatch)
        guess = self.inverse(torch.cat([before, after], -1))
        start = 0
        losses = self._surprise(before, after, minibatch)
        for name, marginal in self.learner.policy.head.by_leaf.items():
            taken = marginal.encode(minibatch[name])
            own = guess[..., start : start + taken.shape[-1]]
            start += taken.shape[-1]
            if isinstance(marginal, Choice):
                scores = torch.unflatten(own, -1, (marginal.elements, -1)).log_softmax(-1)
                losses = losses - marginal.pick(scores, minibatch[name])
            else:
                losses = losses + (own - taken).square().sum(-1)
        return masked_mean(losses, minibatch["valid"]), {}
