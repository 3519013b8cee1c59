"""How an action is chosen from the policy's distribution while training."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from reinforge.capture import Noise
from reinforge.capture.named import Tensors
from reinforge.core.parts import register
from reinforge.core.schedules import Schedule, Schedules
from reinforge.policy.networks.head import ActionDistribution


@dataclass(frozen=True)
class Situation:
    """What an exploration may draw on, for a batch of agents."""

    noise: Noise
    rank: Tensor
    """Each agent's env's place among all envs of all runners, from 0 to 1: [batch, 1]."""
    state: Tensors
    """Each agent's state. What is assigned to an entry is kept for the agent's next step."""
    inputs: Tensors
    """What the policy was given, [1, batch, ...]."""
    memory: Tensors


class Exploration(nn.Module):
    """Subclass it with `forward`. Buffers are saved with the run."""

    def __init__(self) -> None:
        super().__init__()
        self._schedules = Schedules()

    def schedule(self, name: str, rate: float | Schedule) -> Tensor:
        """A tensor that holds the rate's present value, which is logged under `name`."""
        return self._schedules.add(name, rate)

    def initial_state(self) -> Tensors:
        """One agent's state when its episode starts."""
        return {}

    def begin(self, steps: int, share: float, noise: Noise) -> dict[str, float]:
        """Runs before each rollout, with the steps done and their share of the run. Returns metrics."""
        return self._schedules.advance(share)

    def forward(self, distribution: ActionDistribution, situation: Situation) -> Tensors:
        """The action by leaf name. Any other entry is stored as a column of the table."""
        raise NotImplementedError


@register("exploration", "greedy")
class Greedy(Exploration):
    """The most likely or most valuable action."""

    def forward(self, distribution: ActionDistribution, situation: Situation) -> Tensors:
        return distribution.mode()


@register("exploration", "sample")
class Sample(Exploration):
    """Draws from the policy's own distribution."""

    def forward(self, distribution: ActionDistribution, situation: Situation) -> Tensors:
        action = distribution.sample(situation.noise)
        if all(family.has_density for family, _ in distribution.parts.values()):
            return action | {"log_prob": distribution.log_prob(action)}
        return action


@register("exploration", "random")
class Random(Exploration):
    """Any legal action."""

    def forward(self, distribution: ActionDistribution, situation: Situation) -> Tensors:
        return distribution.random(situation.noise)


def sometimes_random(action: Tensors, when: Tensor, distribution: ActionDistribution, noise: Noise) -> Tensors:
    return {name: torch.where(when, random, action[name]) for name, random in distribution.random(noise).items()}


class WarmUp(Exploration):
    """Acts at random for the run's first steps, and then as `later` does."""

    def __init__(self, later: Exploration, steps: int, device: torch.device) -> None:
        super().__init__()
        self.later, self._steps = later, steps
        self._warming = torch.tensor(True, device=device)

    def initial_state(self) -> Tensors:
        return self.later.initial_state()

    def begin(self, steps: int, share: float, noise: Noise) -> dict[str, float]:
        self._warming.fill_(steps < self._steps)
        return self.later.begin(steps, share, noise)

    def forward(self, distribution: ActionDistribution, situation: Situation) -> Tensors:
        chosen: Tensors = self.later(distribution, situation)
        return chosen | sometimes_random(chosen, self._warming, distribution, situation.noise)
