"""The built-in loss for smooth actions: the temporal term of CAPS (Mysore et al. 2021)."""

import torch
from torch import Tensor

from reinforge.capture.named import Tensors, masked_mean
from reinforge.core.errors import SettingsError
from reinforge.core.registry import register
from reinforge.core.settings import NonNegative
from reinforge.learner.batch import Batch
from reinforge.learner.losses import Loss
from reinforge.policy import NetworkPolicy
from reinforge.policy.networks.joint import JointDistribution
from reinforge.spaces.leaves import choices


def action_change(before: Tensor, after: Tensor, valid: Tensor) -> Tensor:
    """Returns the mean squared difference of actions [length, batch, elements], over the pairs that are `valid`."""
    return masked_mean((after - before).square().mean(-1), valid)


@register("loss", "smooth")
class Smooth(Loss):
    """Penalises the squared change of the greedy continuous action from one step to the next, with the weight `coef`.

    An element with both bounds counts as running from -1 to 1.
    """

    def __init__(self, policy: NetworkPolicy, coef: NonNegative = 1.0) -> None:
        super().__init__()
        self._names = [leaf.name for leaf in policy.spec.agent.action_leaves if not choices(leaf.space)]
        if not self._names:
            raise SettingsError(
                f"algorithm.losses: smooth needs continuous actions, but they are {policy.spec.agent.action_space}"
            )
        self._has_memory = policy.body.memory is not None
        if self._has_memory and policy.window < 2:
            raise SettingsError("algorithm.losses: smooth needs a network.window of 2 or more, to compare two steps")
        self._coef = coef

    def _greedy(self, distribution: JointDistribution) -> Tensor:
        # It is not clipped, so that an action that jumps from one bound to the other still has a gradient.
        action = distribution.mode()
        return torch.cat([action[name] for name in self._names], -1)

    def forward(self, batch: Batch) -> tuple[Tensor, Tensors]:
        action = self._greedy(batch.distribution)
        if self._has_memory:
            change = action_change(action[:-1], action[1:], batch.valid[1:])
        else:
            change = action_change(action, self._greedy(batch.next_distribution), batch.valid & batch.continues)
        return self._coef * change, {"action_change": change}
