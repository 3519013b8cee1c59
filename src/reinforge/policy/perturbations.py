"""Explorations that perturb a greedy policy, for algorithms that learn off-policy."""

import copy

import torch
from torch import Tensor, nn

from reinforge.capture import Noise
from reinforge.capture.named import Tensors
from reinforge.core.errors import SettingsError
from reinforge.core.registry import register
from reinforge.core.schedules import Rate, Schedule
from reinforge.core.settings import Count, Fraction, NonNegative, Positive
from reinforge.policy.exploration import Exploration, Situation, sometimes_random
from reinforge.policy.network_policy import NetworkPolicy
from reinforge.policy.networks.continuous import Continuous
from reinforge.policy.networks.distributions import Choice, Distribution, draw_softmax
from reinforge.policy.networks.head import IndependentHead
from reinforge.policy.networks.joint import JointDistribution

_FADING_EPSILON = Schedule(start=1, end=0.05, until=0.2)


def _require(policy: NetworkPolicy, kind: type[Distribution], name: str, instead: str) -> None:
    if policy.team or not isinstance(policy.head, IndependentHead):
        raise SettingsError(f"algorithm.exploration: {name} needs an action whose parts are independent")
    for leaf, marginal in policy.head.by_leaf.items():
        if not isinstance(marginal, kind):
            raise SettingsError(f"algorithm.exploration: {name} cannot vary {leaf}, a {marginal.space}. {instead} can.")


def _spread_out(rate: Tensor, spread: float, situation: Situation) -> Tensor:
    """Varies a rate from `rate` in the first env to `rate ** (1 + spread)` in the last (Horgan et al. 2018, 4.1)."""
    if spread:
        return (rate.clamp(min=1e-30).log() * (1 + spread * situation.rank)).exp()
    return rate


@register("exploration", "epsilon_greedy")
class EpsilonGreedy(Exploration):
    """Takes a random legal action with probability `epsilon`, and otherwise the best."""

    def __init__(self, epsilon: Rate = _FADING_EPSILON, spread: NonNegative = 0.0) -> None:
        super().__init__()
        highest = max(epsilon.start, epsilon.end) if isinstance(epsilon, Schedule) else epsilon
        if highest > 1:
            raise SettingsError("algorithm.exploration.epsilon: is a probability, so it cannot be above 1")
        self.epsilon = self.schedule("epsilon", epsilon)
        self.spread = spread

    def forward(self, distribution: JointDistribution, situation: Situation) -> Tensors:
        is_random = situation.noise.uniform(situation.rank.shape) < _spread_out(self.epsilon, self.spread, situation)
        return sometimes_random(distribution.mode(), is_random, distribution, situation.noise)


@register("exploration", "soft_q")
class SoftQ(Exploration):
    """Draws from the softmax of the values divided by `temperature`."""

    def __init__(self, policy: NetworkPolicy, temperature: Rate = 1.0) -> None:
        super().__init__()
        _require(policy, Choice, "soft_q", "gaussian")
        self.temperature = self.schedule("exploration_temperature", temperature)

    def forward(self, distribution: JointDistribution, situation: Situation) -> Tensors:
        temperature = self.temperature.clamp(min=1e-6)
        return {
            name: draw_softmax(scores / temperature, situation.noise)
            for name, (_, scores) in distribution.parts.items()
        }


@register("exploration", "ornstein_uhlenbeck")
class OrnsteinUhlenbeck(Exploration):
    """Adds a random walk with steps of `scale`, which decays by `theta` each step. The action's bounds are -1 and 1."""

    def __init__(
        self, policy: NetworkPolicy, scale: Rate = 0.2, theta: Fraction = 0.15, spread: NonNegative = 0.0
    ) -> None:
        super().__init__()
        _require(policy, Continuous, "added noise", "epsilon_greedy")
        self.scale = self.schedule("noise_scale", scale)
        self.theta = theta
        self.spread = spread
        self._sizes = {name: action.shape[-1] for name, action in policy.head.example.items()}

    def initial_state(self) -> Tensors:
        return {name: torch.zeros(size) for name, size in self._sizes.items() if self.theta < 1}

    def forward(self, distribution: JointDistribution, situation: Situation) -> Tensors:
        scale = _spread_out(self.scale, self.spread, situation)
        action = {}
        for name, (marginal, parameters) in distribution.parts.items():
            best = marginal.mode(parameters)
            offset = scale * situation.noise.normal(best.shape)
            if name in situation.state:
                offset = (1 - self.theta) * situation.state[name] + offset
                situation.state[name] = offset
            action[name] = marginal.encode(best + offset)
        return action


@register("exploration", "gaussian")
class GaussianNoise(OrnsteinUhlenbeck):
    """Adds independent Gaussian noise with the standard deviation `scale`."""

    def __init__(self, policy: NetworkPolicy, scale: Rate = 0.1, spread: NonNegative = 0.0) -> None:
        super().__init__(policy, scale, 1.0, spread)


@register("exploration", "parameter_noise")
class ParameterNoise(Exploration):
    """Acts greedily with perturbed weights, which are drawn anew each `every` steps (Plappert et al. 2018).

    The size of the perturbation adapts until it moves actions by `distance`. That is the fraction of discrete choices
    that change, or the root mean square change of continuous ones.
    """

    offset: Tensor
    scale: Tensor
    moved: Tensor
    drawn_at: Tensor

    def __init__(self, policy: NetworkPolicy, distance: Rate = 0.2, every: Count = 100, scale: Positive = 0.05) -> None:
        super().__init__()
        # The tuple keeps both policies from being registered as submodules, and saved with the exploration.
        self._policies = policy, copy.deepcopy(policy).requires_grad_(False).eval()
        self._discrete = all(isinstance(marginal, Choice) for marginal in policy.head.by_leaf.values())
        self.distance = self.schedule("noise_distance", distance)
        self._every = every
        self.register_buffer("offset", torch.zeros(sum(weights.numel() for weights in policy.parameters())))
        self.register_buffer("scale", torch.tensor(scale))
        self.register_buffer("moved", torch.zeros(2))
        self.register_buffer("drawn_at", torch.tensor(-every))

    @torch.no_grad()
    def begin(self, steps: int, share: float, noise: Noise) -> dict[str, float]:
        metrics = super().begin(steps, share, noise)
        if steps - int(self.drawn_at) >= self._every:
            total, count = self.moved.tolist()
            if count:
                distance = total / count if self._discrete else (total / count) ** 0.5
                self.scale.mul_(1.05 if distance < float(self.distance) else 1 / 1.05)
            self.offset.copy_(self.scale * noise.normal(self.offset.shape))
            self.moved.zero_()
            self.drawn_at.fill_(steps)
        clean, perturbed = self._policies
        perturbed.load_snapshot(clean.snapshot())
        perturbed.requires_grad_(False).eval()
        weights: list[nn.Parameter] = list(perturbed.parameters())
        offsets = self.offset.split([weight.numel() for weight in weights])  # type: ignore[no-untyped-call]
        for weight, offset in zip(weights, offsets, strict=True):
            weight.add_(offset.view_as(weight))
        return metrics | {"noise_scale": float(self.scale)}

    def forward(self, distribution: JointDistribution, situation: Situation) -> Tensors:
        perturbed = self._policies[1]
        best = distribution.mode()
        perturbed_distribution, _ = perturbed(situation.inputs, situation.memory)
        action = {name: sequence[0] for name, sequence in perturbed_distribution.mode().items()}
        for name, chosen in action.items():
            if chosen.is_floating_point():
                change = (chosen - best[name]).square()
            else:
                change = (chosen != best[name]).float()
            self.moved += torch.stack([change.mean(), torch.ones_like(self.scale)])
        return action
