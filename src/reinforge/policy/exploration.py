"""An exploration chooses an action from the policy's distribution during training."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from reinforge.capture import Noise
from reinforge.capture.named import Tensors
from reinforge.core.registry import register
from reinforge.core.schedules import Schedule, Schedules
from reinforge.policy.networks.joint import JointDistribution


@dataclass(frozen=True)
class Situation:
    """What an exploration may use besides the distribution, for a batch of agents."""

    noise: Noise
    rank: Tensor
    """The place of each agent's env among all envs of the run, from 0 to 1, as [batch, 1]."""
    state: Tensors
    """Each agent's exploration state. A value that is assigned to an entry is kept for the agent's next step."""
    inputs: Tensors
    """The policy's inputs, as [1, batch, ...]."""
    memory: Tensors


class Exploration(nn.Module):
    """The base class of explorations. A subclass defines `forward`. Its buffers are saved with the run."""

    def __init__(self) -> None:
        super().__init__()
        self._schedules = Schedules()

    def schedule(self, name: str, rate: float | Schedule) -> Tensor:
        """Returns a tensor that always holds the rate's present value. The value is logged under `name`."""
        return self._schedules.add(name, rate)

    def initial_state(self) -> Tensors:
        """Returns one agent's state at the start of its episode."""
        return {}

    def begin(self, steps: int, share: float, noise: Noise) -> dict[str, float]:
        """Runs before each rollout, with the steps done and the fraction of the run that they are. Returns metrics."""
        return self._schedules.advance(share)

    def forward(self, distribution: JointDistribution, situation: Situation) -> Tensors:
        """Returns the action, by the name of each leaf. Any other entry is stored as a column of the rollout."""
        raise NotImplementedError


@register("exploration", "greedy")
class Greedy(Exploration):
    """Takes the most likely or most valuable action."""

    def forward(self, distribution: JointDistribution, situation: Situation) -> Tensors:
        return distribution.mode()


@register("exploration", "sample")
class Sample(Exploration):
    """Draws from the policy's own distribution."""

    def forward(self, distribution: JointDistribution, situation: Situation) -> Tensors:
        action = distribution.sample(situation.noise)
        if all(marginal.has_density for marginal, _ in distribution.parts.values()):
            return action | {"log_prob": distribution.log_prob(action)}
        return action


@register("exploration", "random")
class Random(Exploration):
    """Takes a random legal action."""

    def forward(self, distribution: JointDistribution, situation: Situation) -> Tensors:
        return distribution.random(situation.noise)


def sometimes_random(action: Tensors, when: Tensor, distribution: JointDistribution, noise: Noise) -> Tensors:
    """Returns the action, with a random legal one in the rows where `when` [batch, 1] is true."""
    return {name: torch.where(when, random, action[name]) for name, random in distribution.random(noise).items()}


class WarmUp(Exploration):
    """Acts at random for the run's first steps, and then as `later` does."""

    def __init__(self, later: Exploration, steps: int, device: torch.device) -> None:
        super().__init__()
        self.later = later
        self._steps = steps
        self._warming = torch.tensor(True, device=device)

    def initial_state(self) -> Tensors:
        return self.later.initial_state()

    def begin(self, steps: int, share: float, noise: Noise) -> dict[str, float]:
        self._warming.fill_(steps < self._steps)
        return self.later.begin(steps, share, noise)

    def forward(self, distribution: JointDistribution, situation: Situation) -> Tensors:
        chosen: Tensors = self.later(distribution, situation)
        chosen = chosen | sometimes_random(chosen, self._warming, distribution, situation.noise)
        if "log_prob" in chosen:
            chosen["log_prob"] = torch.where(self._warming, distribution.random_log_prob(chosen), chosen["log_prob"])
        return chosen
