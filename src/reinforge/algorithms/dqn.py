"""Deep Q-learning (Mnih et al. 2015), and Rainbow (Hessel et al. 2018) with quantiles for its distribution."""

from typing import Any, ClassVar, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from reinforge.algorithms.common.critics import Target, huber, quantile_loss
from reinforge.algorithms.common.off_policy import OffPolicy
from reinforge.algorithms.common.sampling import BatchSource, Bootstrapping, ReplayObjective
from reinforge.capture.named import Tensors
from reinforge.core.parts import ExplorationPart, Part
from reinforge.core.registry import register
from reinforge.core.schedules import Rate, Schedule
from reinforge.core.settings import Count, InvalidSettings, Positive
from reinforge.learner import Learner
from reinforge.learner.batch import Batch
from reinforge.learner.minimizer import Minimizer
from reinforge.policy.networks.body import Body
from reinforge.policy.networks.head import Head, IndependentHead
from reinforge.policy.networks.q_values import QValues
from reinforge.spaces.leaves import Leaf, choices


class QLearning(OffPolicy):
    """The settings of an algorithm whose network gives a value to each discrete action."""

    default_network: ClassVar[dict[str, Any]] = OffPolicy.default_network | {"hidden": (128, 128)}
    has_critic: ClassVar[bool] = False

    learning_rate: Rate = Schedule(start=1e-3, end=0)
    rollout_length: Count = 32
    minibatch_size: Count = 128
    max_grad_norm: Positive | None = 10.0
    exploration: ExplorationPart = Part("exploration", "epsilon_greedy")
    steps_per_update: Positive = 4.0
    tau: float = Field(1.0, gt=0, le=1)
    target_update_every: Count = 100
    double: bool = True
    """Whether the online network picks the next action and the target network values it (double DQN)."""
    dueling: bool = False
    """Whether the network learns the state's value and each action's advantage as separate outputs."""

    def distribution_for(self, leaf: Leaf) -> Part:
        if not choices(leaf.space):
            raise self.misfit(leaf, "discrete actions")
        return Part("distribution", "q_values", {"dueling": self.dueling})


@register("algorithm", "dqn")
class DQN(QLearning):
    """Deep Q-learning. It learns the value of each discrete action from replay, and takes the best one."""

    noisy: bool = False
    """Whether to explore by learned noise on the weights. Set `exploration: greedy` to rely on that alone."""
    quantiles: Count = 1
    """Above 1, the network learns this many quantiles of each return, and not only its mean."""

    def distribution_for(self, leaf: Leaf) -> Part:
        part = super().distribution_for(leaf)
        return Part(part.kind, part.name, {**part.settings, "quantiles": self.quantiles})

    @property
    def layer_design(self) -> dict[str, bool]:
        return {"noisy": self.noisy, "noisy_cnn": self.noisy, "streams": self.dueling}

    def build(self, learner: Learner) -> "DQNObjective":
        return DQNObjective(self, learner, self.source(learner, critic=False), self.double)


@register("algorithm", "rainbow")
class Rainbow(DQN):
    """DQN with prioritised replay, n-step returns, dueling streams, noisy layers and quantiles."""

    exploration: ExplorationPart = Part("exploration", "greedy")
    n_step: Count = 3
    prioritized: bool = True
    dueling: bool = True
    noisy: bool = True
    quantiles: Count = 16

    @model_validator(mode="after")
    def _explores(self) -> Self:
        if not self.noisy and "exploration" not in self.model_fields_set:
            raise InvalidSettings.at("noisy", "without it Rainbow would not explore. Add exploration: epsilon_greedy")
        return self


class QNetwork(nn.Module):
    """A policy's body and head without its connectors, so that a target network can copy just those."""

    def __init__(self, body: Body, head: Head) -> None:
        super().__init__()
        assert isinstance(head, IndependentHead)
        self.body = body
        self.head = head

    def value_of(self, features: Tensor, action: Tensors) -> Tensor:
        """Returns the values of these actions, as [length, batch, quantiles]."""
        outputs = self.head.outputs(features)
        values = [
            marginal.value_of(outputs[name], action[name])
            for name, marginal in self.head.by_leaf.items()
            if isinstance(marginal, QValues)
        ]
        return sum(values[1:], values[0])


class DQNObjective(ReplayObjective):
    """Regresses the value of each action taken on its n-step target. QMIX passes a `mixer` to train with it."""

    def __init__(
        self,
        settings: Bootstrapping,
        learner: Learner,
        source: BatchSource,
        double: bool,
        mixer: nn.Module | None = None,
    ) -> None:
        super().__init__(learner, source, settings.minibatch_size)
        self._double = double
        online = QNetwork(learner.policy.body, learner.policy.head)
        # The tuple keeps the policy's layers from being registered as submodules, and so from being saved twice.
        self._online = (online,)
        trained: list[nn.Module] = [online]
        if mixer is not None:
            trained.append(mixer)
        self.targets = nn.ModuleList(Target(network, settings.tau, settings.target_update_every) for network in trained)
        self.minimize = learner.minimizer(
            self.loss,
            trained,
            settings.learning_rate,
            max_grad_norm=settings.max_grad_norm,
            after=self._follow,
        )

    def _follow(self) -> None:
        for target in self.targets:
            assert isinstance(target, Target)
            target.follow()

    @torch.no_grad()
    def bootstrap_value(self, batch: Batch) -> Tensor:
        """Returns the target network's value of the best legal action in the row that each step bootstraps from."""
        target = self.targets[0].network
        assert isinstance(target, QNetwork)
        features = batch.bootstrap(target.body)
        if self._double:
            online = self._online[0]
            best = online.head(batch.bootstrap(online.body), batch.bootstrap_mask).mode()
        else:
            best = target.head(features, batch.bootstrap_mask).mode()
        return target.value_of(features, best)

    def value(self, features: Tensor, batch: Batch) -> Tensor:
        """Returns the online network's values [length, batch, quantiles] of the actions that were taken."""
        return self._online[0].value_of(features, batch.columns)

    def loss(self, minibatch: Tensors) -> tuple[Tensor, Tensors]:
        batch = Batch(minibatch, self.policy)
        value = self.value(batch.now(self.policy.body), batch)
        target = batch.target(self.bootstrap_value(batch))
        return regression(batch, value, target)

    def minimizers_of(self, update: int) -> tuple[Minimizer, ...]:
        return (self.minimize,)


def regression(batch: Batch, value: Tensor, target: Tensor) -> tuple[Tensor, Tensors]:
    """Returns the Huber or quantile loss of values [length, batch, quantiles], with the mean value and TD errors."""
    if value.shape[-1] > 1:
        losses = quantile_loss(value, target)
    else:
        losses = huber(value - target).squeeze(-1)
    mean = value.mean(-1)
    return batch.weighted_mean(losses), {"q_value": batch.mean(mean), "error": (mean - target.mean(-1)).abs()}
