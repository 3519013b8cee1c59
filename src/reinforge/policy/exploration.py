"""How an action is chosen from the policy's distribution while training."""

from dataclasses import dataclass

from torch import nn

from reinforge.capture import Noise
from reinforge.parts import register
from reinforge.policy.head import Joint
from reinforge.steps import Tensors


@dataclass(frozen=True)
class Situation:
    """What an exploration may draw on, for a batch of agents."""

    noise: Noise


class Exploration(nn.Module):
    def forward(self, distribution: Joint, situation: Situation) -> Tensors:
        """The action by leaf name. Any other entry is stored as a column of the table."""
        raise NotImplementedError


@register("exploration", "greedy")
class Greedy(Exploration):
    """The most likely or most valuable action."""

    def forward(self, distribution: Joint, situation: Situation) -> Tensors:
        return distribution.mode()


@register("exploration", "sample")
class Sample(Exploration):
    """Draws from the policy's own distribution."""

    def forward(self, distribution: Joint, situation: Situation) -> Tensors:
        action = distribution.sample(situation.noise)
        return action | {"log_prob": distribution.log_prob(action)}
