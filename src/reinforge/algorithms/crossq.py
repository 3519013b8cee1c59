"""CrossQ (Bhatt et al. 2024): SAC whose critics have batch normalisation in place of target networks.

By default its critics are categorical and its rewards are scaled, as in XQC (Palenicek et al. 2026).
"""

import logging
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from pydantic import Field, field_validator, model_validator
from torch import Tensor

from reinforge.algorithms.sac import SAC, SACObjective
from reinforge.capture.named import Tensors
from reinforge.core.errors import SettingsError
from reinforge.core.parts import Part
from reinforge.core.registry import register
from reinforge.core.settings import Count, Positive
from reinforge.data.table import Table
from reinforge.learner import Learner
from reinforge.learner.batch import Batch
from reinforge.learner.optimizers import AnyOptimizer
from reinforge.policy import Network
from reinforge.policy.networks.modes import evaluating
from reinforge.spaces.leaves import Array

logger = logging.getLogger("reinforge")

_MANY_CLIPPED = 0.2
_BETAS = {"betas": [0.5, 0.999]}


@register("algorithm", "crossq")
class CrossQ(SAC):
    """SAC without target networks. Its values spread sooner, so it needs fewer env steps."""

    takes_discrete: ClassVar[bool] = False
    default_network: ClassVar[dict[str, Any]] = SAC.default_network | {"norm": "batch"}
    settled_by_training: ClassVar[tuple[str, ...]] = (*SAC.settled_by_training, "value_limit")

    optimizer: AnyOptimizer = Part("optimizer", "adam", _BETAS)
    """Adam and AdamW get the betas (0.5, 0.999), unless others are given."""
    rollout_length: Count = 16
    policy_delay: Count = 3
    """The number of the critics' steps for each step of the actor."""
    tau: float = Field(1.0, gt=0, le=1)
    """It does not apply, since there are no target networks."""
    scale_rewards: bool = True
    initial_temperature: Positive = 0.01
    atoms: Count = 101
    """The number of values over which a critic predicts a distribution. With 1, it predicts only the mean."""
    value_limit: Positive = 10.0
    """The atoms run from minus this to this, in scaled rewards. It doubles whenever many targets lie beyond it."""

    @field_validator("optimizer")
    @classmethod
    def _keeps_betas(cls, part: Part) -> Part:
        if part.name in ("adam", "adamw"):
            return replace(part, settings={**_BETAS, **part.settings})
        return part

    @model_validator(mode="after")
    def _has_no_target(self) -> Self:
        self.refuse_changed(["tau", "target_update_every"], "does not apply to CrossQ, which has no target network")
        if self.atoms == 1:
            self.refuse_changed(["value_limit"], "applies only with several atoms")
        return self

    def check_network(self, network: Network) -> None:
        super().check_network(network)
        if network.for_critic().norm in (None, "none") and network.for_critic().body.name == "mlp":
            raise SettingsError("network.norm: without it CrossQ's critics diverge. SAC has target networks instead.")

    def build(self, learner: Learner) -> "CrossQObjective":
        return CrossQObjective(self, learner)


def project(probabilities: Tensor, values: Tensor, support: Tensor) -> Tensor:
    """Splits the probability of each value between the two nearest atoms (Bellemare et al. 2017, eq. 7)."""
    last = len(support) - 1
    position = ((values - support[0]) / (support[-1] - support[0]) * last).clamp(0, last)
    below = position.floor().clamp(max=last - 1)
    upper_share = probabilities * (position - below)
    index = below.long()
    projected = torch.zeros_like(probabilities).scatter_add(-1, index, probabilities - upper_share)
    return projected.scatter_add(-1, index + 1, upper_share)


class CrossQObjective(SACObjective):
    """Values the sampled steps and their successors in one batch, so that the batch statistics cover both."""

    has_target = False

    def __init__(self, settings: CrossQ, learner: Learner) -> None:
        super().__init__(settings, learner, settings.atoms)
        self.policy_delay = settings.policy_delay
        self._report_clipped = learner.summing(2, self._widen)
        if not any("Norm" in type(module).__name__ for module in self.critics.modules()):
            logger.warning("CrossQ's critics have no normalisation layer, and may diverge. Add one to their body.")
        if settings.atoms > 1:
            self.critics.support = torch.linspace(-settings.value_limit, settings.value_limit, settings.atoms)

    def actor_value(self, values: Tensor) -> Tensor:
        return self.critics.mean_of(values).amin(0)

    def critic_loss(self, minibatch: Tensors) -> tuple[Tensor, Tensors]:
        batch = Batch(minibatch, self.policy)
        with torch.no_grad(), evaluating(self.policy.body):
            following, log_prob = self.sample(self.policy.head(batch.bootstrap(self.policy.body), None))
        actions = {name: torch.cat([minibatch[name], action]) for name, action in following.items()}
        values, later = self.critics(torch.cat(batch.both(self.critics.body, critic=True)), actions).chunk(2, 1)
        later = later.detach()
        bonus = -self.temperature * log_prob[..., None]
        support = self.critics.support
        if support is None:
            return self.regression(batch, values, batch.target(later.amin(0) + bonus))
        lowest = self.critics.mean_of(later).argmin(0, keepdim=True)[..., None]
        probabilities = later.gather(0, lowest.expand(later[:1].shape))[0].softmax(-1)
        atoms = batch.target(support + bonus)
        losses = -(project(probabilities, atoms, support) * values.log_softmax(-1)).sum((0, -1))
        mean = self.critics.mean_of(values.detach()).mean(0)
        target = (probabilities * atoms).sum(-1)
        clipped = batch.mean((probabilities * (atoms.abs() > support[-1])).sum(-1))
        results = {"q_value": batch.mean(mean), "clipped_targets": clipped, "error": (mean - target).abs()}
        return batch.weighted_mean(losses), results

    def actor_loss(self, minibatch: Tensors) -> tuple[Tensor, Tensors]:
        # The running statistics must come from the joint batches alone.
        with evaluating(self.critics.body):
            return super().actor_loss(minibatch)

    def update(self, table: Table) -> None:
        before = self.updates
        super().update(table)
        if self.critics.support is not None and self.updates > before:
            self._report_clipped(np.array([self.train_critics.latest("clipped_targets", 1), 1]))
            self.learner.log("value_limit", self.critics.support[-1])

    def _widen(self, sums: Array) -> None:
        """Doubles the range of the atoms if many targets lay beyond it, where the critics cannot tell them apart.

        `sums` has the learners' total share of such targets, and their number, so all widen together.
        """
        clipped, learners = sums
        if self.critics.support is not None and clipped / learners > _MANY_CLIPPED:
            self.critics.support.mul_(2)
