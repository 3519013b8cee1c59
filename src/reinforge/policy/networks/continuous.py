"""Distributions over continuous actions."""

import math
from collections.abc import Callable

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.nn import functional

from reinforge.capture import Noise
from reinforge.core.registry import register
from reinforge.policy.networks.distributions import Distribution
from reinforge.spaces.leaves import Simplex, Space

_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
_HUGE_BOUND = 1e18
_SAMPLED_NOISE = 0.1
# Each try is accepted with a probability above 0.95.
_GAMMA_TRIES = 6


def bounded(space: spaces.Box) -> np.ndarray:
    """Returns for each element whether it has both bounds. Envs often write a dtype's limit to mean no bound."""
    both: np.ndarray = (space.low.astype(float) > -_HUGE_BOUND) & (space.high.astype(float) < _HUGE_BOUND)
    return both.ravel()


class Continuous(Distribution):
    """The base class for a Box. An element with both bounds runs from -1 to 1. Others have the env's units."""

    centre: Tensor
    radius: Tensor
    low: Tensor
    high: Tensor
    limit: Tensor

    def __init__(self, space: spaces.Box) -> None:
        super().__init__(space)
        self.size = self.elements = math.prod(self.shape)
        self._whole = np.dtype(space.dtype).kind != "f"
        both = bounded(space)
        low = space.low.astype(np.float64).ravel()
        high = space.high.astype(np.float64).ravel()
        if self._whole:
            low = low.clip(min=-(2.0**62))
            high = high.clip(max=2.0**62)
        inner_low = np.where(both, low, -1)
        inner_high = np.where(both, high, 1)
        # Without both bounds, 0 stands for the legal value nearest to it. Integers get equal parts of [-1, 1].
        centre = np.where(both, (inner_low + inner_high) / 2, np.clip(0, low, high))
        radius = (inner_high - inner_low) / 2 + 0.5 * (self._whole & both)
        if space.dtype in (np.float16, np.float32):
            dtype = torch.float32
        else:
            dtype = torch.float64
        for name, values in {"centre": centre, "radius": radius, "low": low, "high": high}.items():
            self.register_buffer(name, torch.tensor(values, dtype=dtype), persistent=False)
        self.register_buffer("limit", torch.tensor(np.where(both, 1, np.inf), dtype=torch.float32), persistent=False)

    @classmethod
    def fits(cls, space: Space) -> bool:
        return isinstance(space, spaces.Box) and not isinstance(space, Simplex)

    def random(self, parameters: Tensor, noise: Noise) -> Tensor:
        shape = (*parameters.shape[:-1], self.elements)
        return torch.where(self.limit == 1, 2 * noise.uniform(shape) - 1, noise.normal(shape))

    def random_log_prob(self, parameters: Tensor, action: Tensor) -> Tensor:
        return torch.where(self.limit == 1, -math.log(2), -0.5 * action.square() - _HALF_LOG_TWO_PI).sum(-1)

    def to_env(self, action: Tensor) -> Tensor:
        value = self.centre + self.radius * action
        if self._whole:
            value = value.round()
        return super().to_env(value.clamp(self.low, self.high))

    def from_env(self, value: Tensor) -> Tensor:
        offset = value.reshape(len(value), -1).double() - self.centre
        return torch.where(self.radius > 0, offset / self.radius, 0).float()

    def encode(self, action: Tensor) -> Tensor:
        return action.clamp(-self.limit, self.limit)

    def _as_delivered(self, action: Tensor, log_std: Tensor, standardize: Callable[[Tensor], Tensor]) -> Tensor:
        """Returns the log-probability of what the env gets. A value that was clipped or rounded has the probability of
        all the samples that lead to it. `standardize` maps an action to the standard normal that it was made from.
        """
        radius = self.radius.double().clamp(min=1e-30)
        half = 0.5 * self._whole
        value = self.centre + radius * action
        if self._whole:
            value = value.round()
        value = value.clamp(self.low, self.high)
        # A bound may come back from a file slightly off.
        at_low = value <= self.low + 1e-6 * radius
        at_high = value >= self.high - 1e-6 * radius
        start = standardize((value - half - self.centre) / radius)
        end = standardize((value + half - self.centre) / radius)
        start = torch.where(at_low, -torch.inf, start)
        end = torch.where(at_high, torch.inf, end)
        # The normal distribution function is precise only in its lower tail.
        start, end = torch.where(start > 0, -end, start), torch.where(start > 0, -start, end)
        log_mass = (torch.special.ndtr(end) - torch.special.ndtr(start)).log()
        # Like a density, this is given in the policy's units, from which it is converted.
        log_mass = log_mass + torch.where(self.radius > 0, radius.log(), 0)
        log_density = _normal_log_prob(standardize(action), log_std)
        return torch.where(at_low | at_high | self._whole, log_mass.float(), log_density).sum(-1)


def _normal_log_prob(standardized: Tensor, log_std: Tensor) -> Tensor:
    return -0.5 * standardized.square() - log_std - _HALF_LOG_TWO_PI


@register("distribution", "gaussian")
class Gaussian(Continuous):
    """A diagonal Gaussian whose learned deviation does not depend on the observation. The env gets a clipped sample."""

    def __init__(self, space: spaces.Box, log_std: float = 0.0) -> None:
        super().__init__(space)
        self.log_std = nn.Parameter(torch.full((self.size,), log_std))

    def sample(self, parameters: Tensor, noise: Noise) -> Tensor:
        return parameters + self.log_std.exp() * noise.normal(parameters.shape)

    def mode(self, parameters: Tensor) -> Tensor:
        return parameters

    def log_prob(self, parameters: Tensor, action: Tensor) -> Tensor:
        return _normal_log_prob((action - parameters) * (-self.log_std).exp(), self.log_std).sum(-1)

    def sampled_log_prob(self, parameters: Tensor, action: Tensor) -> Tensor:
        return self._as_delivered(action, self.log_std, lambda value: (value - parameters) * (-self.log_std).exp())

    def entropy(self, parameters: Tensor) -> Tensor:
        return (self.log_std + 0.5 + _HALF_LOG_TWO_PI).sum().expand(parameters.shape[:-1])


class _Squashed(Continuous):
    @classmethod
    def fits(cls, space: Space) -> bool:
        return super().fits(space) and isinstance(space, spaces.Box) and bool(bounded(space).all())


def _log_tanh_slope(raw: Tensor) -> Tensor:
    return 2 * (math.log(2) - raw - functional.softplus(-2 * raw))


@register("distribution", "squashed_gaussian")
class SquashedGaussian(_Squashed):
    """The tanh of a Gaussian whose deviation depends on the observation (Haarnoja et al. 2018, appendix C)."""

    def __init__(self, space: spaces.Box) -> None:
        super().__init__(space)
        self.size = 2 * self.elements

    def _moments(self, parameters: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = parameters.chunk(2, -1)
        return mean, log_std.clamp(-10, 2)

    def sample_with_log_prob(self, parameters: Tensor, noise: Noise) -> tuple[Tensor, Tensor]:
        """Returns a reparameterised sample and its log-probability, which is exact even where tanh rounds to 1."""
        mean, log_std = self._moments(parameters)
        standardized = noise.normal(mean.shape)
        raw = mean + log_std.exp() * standardized
        return raw.tanh(), (_normal_log_prob(standardized, log_std) - _log_tanh_slope(raw)).sum(-1)

    def sample(self, parameters: Tensor, noise: Noise) -> Tensor:
        return self.sample_with_log_prob(parameters, noise)[0]

    def mode(self, parameters: Tensor) -> Tensor:
        return self._moments(parameters)[0].tanh()

    def _log_densities(self, parameters: Tensor, action: Tensor) -> Tensor:
        mean, log_std = self._moments(parameters)
        inside = action.clamp(-1 + 1e-6, 1 - 1e-6)
        raw = 0.5 * (inside.log1p() - (-inside).log1p())
        return _normal_log_prob((raw - mean) * (-log_std).exp(), log_std) - _log_tanh_slope(raw)

    def log_prob(self, parameters: Tensor, action: Tensor) -> Tensor:
        return self._log_densities(parameters, action).sum(-1)

    def sampled_log_prob(self, parameters: Tensor, action: Tensor) -> Tensor:
        if not self._whole:
            # An element with equal bounds is certain, whatever was drawn for it.
            return torch.where(self.radius > 0, self._log_densities(parameters, action), 0).sum(-1)
        mean, log_std = self._moments(parameters)
        return self._as_delivered(action, log_std, lambda value: (value.atanh() - mean) * (-log_std).exp())

    def entropy(self, parameters: Tensor) -> Tensor:
        """Estimates the entropy. Tanh's part has no closed form, and uses three-point Gauss-Hermite quadrature."""
        mean, log_std = self._moments(parameters)
        reach = 3**0.5 * log_std.exp()
        slope = (_log_tanh_slope(mean - reach) + 4 * _log_tanh_slope(mean) + _log_tanh_slope(mean + reach)) / 6
        return (log_std + 0.5 + _HALF_LOG_TWO_PI + slope).sum(-1)


@register("distribution", "bounded_gaussian")
class BoundedGaussian(_Squashed):
    """A Gaussian with its mean within the bounds and a deviation from 0.1 to 1. The env gets a clipped sample."""

    def __init__(self, space: spaces.Box) -> None:
        super().__init__(space)
        self.size = 2 * self.elements

    def _moments(self, parameters: Tensor) -> tuple[Tensor, Tensor]:
        mean, spread = parameters.chunk(2, -1)
        return mean.tanh(), 0.1 + 0.9 * (spread + 2).sigmoid()

    def sample(self, parameters: Tensor, noise: Noise) -> Tensor:
        mean, deviation = self._moments(parameters)
        return mean + deviation * noise.normal(mean.shape)

    def mode(self, parameters: Tensor) -> Tensor:
        return self._moments(parameters)[0]

    def log_prob(self, parameters: Tensor, action: Tensor) -> Tensor:
        mean, deviation = self._moments(parameters)
        return _normal_log_prob((action - mean) / deviation, deviation.log()).sum(-1)

    def sampled_log_prob(self, parameters: Tensor, action: Tensor) -> Tensor:
        mean, deviation = self._moments(parameters)
        return self._as_delivered(action, deviation.log(), lambda value: (value - mean) / deviation)

    def entropy(self, parameters: Tensor) -> Tensor:
        return (self._moments(parameters)[1].log() + 0.5 + _HALF_LOG_TWO_PI).sum(-1)


@register("distribution", "deterministic")
class Deterministic(_Squashed):
    """A deterministic action: the tanh of the outputs. It has no density, and sampling adds a little noise."""

    def prepare(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        return outputs.tanh()

    def sample(self, parameters: Tensor, noise: Noise) -> Tensor:
        return (parameters + _SAMPLED_NOISE * noise.normal(parameters.shape)).clamp(-1, 1)

    def sampled_log_prob(self, parameters: Tensor, action: Tensor) -> Tensor:
        log_std = torch.full_like(action, math.log(_SAMPLED_NOISE))
        return self._as_delivered(action, log_std, lambda value: (value - parameters) / _SAMPLED_NOISE)

    def mode(self, parameters: Tensor) -> Tensor:
        return parameters


def _draw_gamma(shape: Tensor, noise: Noise) -> Tensor:
    """Draws from gamma distributions whose shapes are at least 1 (Marsaglia and Tsang 2000)."""
    centre = shape - 1 / 3
    drawn = centre
    for _ in range(_GAMMA_TRIES):
        normal = noise.normal(shape.shape)
        root = (1 + normal * (9 * centre).rsqrt()).clamp(min=1e-10)
        cube = root * root * root
        is_accepted = noise.uniform(shape.shape).log() < 0.5 * normal.square() + centre * (1 - cube + cube.log())
        drawn = torch.where(is_accepted, centre * cube, drawn)
    return drawn


@register("distribution", "dirichlet")
class Dirichlet(Distribution):
    """The distribution for a Simplex. Concentrations stay above 1, so the density is finite. Its greedy action is the
    mean.
    """

    def __init__(self, space: Simplex) -> None:
        super().__init__(space)
        self.size = math.prod(self.shape)

    @classmethod
    def fits(cls, space: Space) -> bool:
        return isinstance(space, Simplex)

    def prepare(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        return 1 + torch.unflatten(functional.softplus(outputs), -1, (-1, self.shape[-1]))

    def _family(self, parameters: Tensor) -> torch.distributions.Dirichlet:
        return torch.distributions.Dirichlet(parameters, validate_args=False)

    def sample(self, parameters: Tensor, noise: Noise) -> Tensor:
        drawn = _draw_gamma(parameters.detach(), noise)
        return (drawn / drawn.sum(-1, keepdim=True)).flatten(-2)

    def mode(self, parameters: Tensor) -> Tensor:
        return self._family(parameters).mean.flatten(-2)

    def log_prob(self, parameters: Tensor, action: Tensor) -> Tensor:
        shares = torch.unflatten(action.clamp(min=1e-12), -1, (-1, self.shape[-1]))
        log_prob: Tensor = self._family(parameters).log_prob(shares)  # type: ignore[no-untyped-call]
        return log_prob.sum(-1)

    def entropy(self, parameters: Tensor) -> Tensor:
        entropy: Tensor = self._family(parameters).entropy()  # type: ignore[no-untyped-call]
        return entropy.sum(-1)
