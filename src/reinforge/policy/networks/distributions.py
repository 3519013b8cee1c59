"""Families of distributions over one leaf of an action space."""

import math

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.nn import functional

from reinforge.capture import Noise
from reinforge.core.parts import register
from reinforge.core.spaces import Simplex, Space, choices

ILLEGAL = -1e30
"""The score of a masked action. It is finite, so that a probability of 0 times it is 0."""
_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
_HUGE_BOUND = 1e18


class Distribution(nn.Module):
    """A family of distributions. Subclass it with `size`, `sample`, `mode`, `log_prob` and `entropy`.

    The methods take the result of `prepare`, under any leading axes. An action is a vector [..., elements] in
    whatever units suit the family; `to_env` turns it into a member of the space.
    """

    _captured_methods = ("prepare", "sample", "mode", "log_prob", "entropy", "random", "to_env", "encode")
    size: int
    """The number of network outputs that it needs."""

    def __init__(self, space: Space) -> None:
        super().__init__()
        self.space = space
        self.shape = tuple(space.shape or ())

    @classmethod
    def fits(cls, space: Space) -> bool:
        return True

    def prepare(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        """The distribution's parameters, from network outputs [..., size] and this leaf's part of the mask."""
        return outputs

    def sample(self, parameters: Tensor, noise: Noise) -> Tensor:
        raise NotImplementedError

    def mode(self, parameters: Tensor) -> Tensor:
        raise NotImplementedError

    def log_prob(self, parameters: Tensor, action: Tensor) -> Tensor:
        raise NotImplementedError

    def entropy(self, parameters: Tensor) -> Tensor:
        raise NotImplementedError

    @property
    def has_density(self) -> bool:
        return type(self).log_prob is not Distribution.log_prob

    def random(self, parameters: Tensor, noise: Noise) -> Tensor:
        """A legal action for blind exploration: uniform where the space has such a thing."""
        return self.sample(parameters, noise)

    def to_env(self, action: Tensor) -> Tensor:
        return action.reshape(*action.shape[:-1], *self.shape) if self.shape else action[..., 0]

    def from_env(self, value: Tensor) -> Tensor:
        """The inverse of `to_env` for a batch [rows, ...], for learning from a dataset."""
        return value.reshape(len(value), -1).float()

    def encode(self, action: Tensor) -> Tensor:
        """The action as an input to a network."""
        return action.float()


def draw_softmax(scores: Tensor, noise: Noise) -> Tensor:
    gumbel = -(-noise.uniform(scores.shape).log()).log()
    return (scores + gumbel).argmax(-1)


class Choice(Distribution):
    """The base for discrete leaves. Parameters are scores [..., elements, values]; an action holds indices."""

    start: Tensor
    slot: Tensor
    real: Tensor

    def __init__(self, space: Space) -> None:
        super().__init__(space)
        starts, counts = (array.ravel() for array in choices(space) or ())
        self.size, self.elements, self.values = int(counts.sum()), len(counts), int(counts.max())
        real = np.arange(self.values) < counts[:, None]
        self._ragged = not real.all()
        self.register_buffer("start", torch.tensor(starts), persistent=False)
        self.register_buffer("slot", torch.tensor(real.cumsum() - 1), persistent=False)
        self.register_buffer("real", torch.tensor(real), persistent=False)

    @classmethod
    def fits(cls, space: Space) -> bool:
        return choices(space) is not None

    def scores(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        if mask is not None:
            outputs = torch.where(mask, outputs, ILLEGAL)
        if not self._ragged:
            return torch.unflatten(outputs, -1, (self.elements, self.values))
        spread = torch.unflatten(outputs.index_select(-1, self.slot), -1, self.real.shape)
        return torch.where(self.real, spread, ILLEGAL)

    def mode(self, parameters: Tensor) -> Tensor:
        return parameters.argmax(-1)

    def legal(self, parameters: Tensor) -> Tensor:
        return parameters > ILLEGAL / 2

    def random(self, parameters: Tensor, noise: Noise) -> Tensor:
        return torch.where(self.legal(parameters), noise.uniform(parameters.shape), -1.0).argmax(-1)

    def one_hot(self, action: Tensor) -> Tensor:
        return action[..., None] == torch.arange(self.values, device=action.device)

    def pick(self, scores: Tensor, action: Tensor) -> Tensor:
        """The sum over elements of the chosen values' scores."""
        return scores.gather(-1, action[..., None]).sum((-2, -1))

    def to_env(self, action: Tensor) -> Tensor:
        return super().to_env(action + self.start)

    def from_env(self, value: Tensor) -> Tensor:
        return value.reshape(len(value), -1).long() - self.start

    def encode(self, action: Tensor) -> Tensor:
        return self.one_hot(action).flatten(-2).float()


@register("distribution", "categorical")
class Categorical(Choice):
    """An independent choice for each element of a Discrete, MultiDiscrete or MultiBinary space."""

    def prepare(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        return self.scores(outputs, mask).log_softmax(-1)

    def sample(self, parameters: Tensor, noise: Noise) -> Tensor:
        return draw_softmax(parameters, noise)

    def log_prob(self, parameters: Tensor, action: Tensor) -> Tensor:
        return self.pick(parameters, action)

    def entropy(self, parameters: Tensor) -> Tensor:
        return -(parameters.exp() * parameters).sum((-2, -1))


@register("distribution", "bernoulli")
class Bernoulli(Categorical):
    """One logit for each bit. A mask has two slots for each bit: whether 0 is legal, and whether 1 is."""

    def __init__(self, space: Space) -> None:
        super().__init__(space)
        self.size = self.elements

    @classmethod
    def fits(cls, space: Space) -> bool:
        return isinstance(space, spaces.MultiBinary)

    def prepare(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        return super().prepare(torch.stack([torch.zeros_like(outputs), outputs], -1).flatten(-2), mask)


def bounded(space: spaces.Box) -> np.ndarray:
    """For each element, whether it has both bounds. Envs often write a dtype's limit for "none"."""
    both: np.ndarray = (space.low.astype(float) > -_HUGE_BOUND) & (space.high.astype(float) < _HUGE_BOUND)
    return both.ravel()


class Continuous(Distribution):
    """The base for a Box. Where an element has both bounds, -1 and 1 stand for them; elsewhere units are the env's."""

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
        low, high = (bound.astype(np.float64).ravel() for bound in (space.low, space.high))
        if self._whole:
            low, high = low.clip(min=-(2.0**62)), high.clip(max=2.0**62)
        inner_low, inner_high = np.where(both, low, -1), np.where(both, high, 1)
        # Without both bounds, 0 stands for the legal value nearest to it. Whole numbers get equal shares of [-1, 1].
        centre = np.where(both, (inner_low + inner_high) / 2, np.clip(0, low, high))
        radius = (inner_high - inner_low) / 2 + 0.5 * (self._whole & both)
        dtype = torch.float32 if space.dtype in (np.float16, np.float32) else torch.float64
        for name, values in {"centre": centre, "radius": radius, "low": low, "high": high}.items():
            self.register_buffer(name, torch.tensor(values, dtype=dtype), persistent=False)
        self.register_buffer("limit", torch.tensor(np.where(both, 1, np.inf), dtype=torch.float32), persistent=False)

    @classmethod
    def fits(cls, space: Space) -> bool:
        return isinstance(space, spaces.Box) and not isinstance(space, Simplex)

    def random(self, parameters: Tensor, noise: Noise) -> Tensor:
        shape = (*parameters.shape[:-1], self.elements)
        return torch.where(self.limit == 1, 2 * noise.uniform(shape) - 1, noise.normal(shape))

    def to_env(self, action: Tensor) -> Tensor:
        value = self.centre + self.radius * action
        return super().to_env((value.round() if self._whole else value).clamp(self.low, self.high))

    def from_env(self, value: Tensor) -> Tensor:
        offset = value.reshape(len(value), -1).double() - self.centre
        return torch.where(self.radius > 0, offset / self.radius, 0).float()

    def encode(self, action: Tensor) -> Tensor:
        return action.clamp(-self.limit, self.limit)


def _normal_log_prob(standardized: Tensor, log_std: Tensor) -> Tensor:
    return -0.5 * standardized.square() - log_std - _HALF_LOG_TWO_PI


@register("distribution", "gaussian")
class Gaussian(Continuous):
    """A diagonal Gaussian with a learned spread that ignores the observation. The env gets its sample clipped."""

    def __init__(self, space: spaces.Box, log_std: float = 0.0) -> None:
        super().__init__(space)
        self.log_std = nn.Parameter(torch.full((self.size,), log_std))

    def sample(self, parameters: Tensor, noise: Noise) -> Tensor:
        return parameters + self.log_std.exp() * noise.normal(parameters.shape)

    def mode(self, parameters: Tensor) -> Tensor:
        return parameters

    def log_prob(self, parameters: Tensor, action: Tensor) -> Tensor:
        return _normal_log_prob((action - parameters) * (-self.log_std).exp(), self.log_std).sum(-1)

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
    """The tanh of a Gaussian whose spread depends on the observation (Haarnoja et al. 2018, appendix C)."""

    def __init__(self, space: spaces.Box) -> None:
        super().__init__(space)
        self.size = 2 * self.elements

    def _moments(self, parameters: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = parameters.chunk(2, -1)
        return mean, log_std.clamp(-10, 2)

    def sample_with_log_prob(self, parameters: Tensor, noise: Noise) -> tuple[Tensor, Tensor]:
        """Differentiable, and exact even where tanh rounds to 1."""
        mean, log_std = self._moments(parameters)
        standardized = noise.normal(mean.shape)
        raw = mean + log_std.exp() * standardized
        return raw.tanh(), (_normal_log_prob(standardized, log_std) - _log_tanh_slope(raw)).sum(-1)

    def sample(self, parameters: Tensor, noise: Noise) -> Tensor:
        return self.sample_with_log_prob(parameters, noise)[0]

    def mode(self, parameters: Tensor) -> Tensor:
        return self._moments(parameters)[0].tanh()

    def log_prob(self, parameters: Tensor, action: Tensor) -> Tensor:
        mean, log_std = self._moments(parameters)
        inside = action.clamp(-1 + 1e-6, 1 - 1e-6)
        raw = 0.5 * (inside.log1p() - (-inside).log1p())
        return (_normal_log_prob((raw - mean) * (-log_std).exp(), log_std) - _log_tanh_slope(raw)).sum(-1)

    def entropy(self, parameters: Tensor) -> Tensor:
        """There is no closed form: tanh's part is estimated by three-point Gauss-Hermite quadrature."""
        mean, log_std = self._moments(parameters)
        reach = 3**0.5 * log_std.exp()
        slope = (_log_tanh_slope(mean - reach) + 4 * _log_tanh_slope(mean) + _log_tanh_slope(mean + reach)) / 6
        return (log_std + 0.5 + _HALF_LOG_TWO_PI + slope).sum(-1)


@register("distribution", "deterministic")
class Deterministic(_Squashed):
    """One action, the tanh of the outputs. It has no density, and sampling adds a little noise."""

    def prepare(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        return outputs.tanh()

    def sample(self, parameters: Tensor, noise: Noise) -> Tensor:
        return (parameters + 0.1 * noise.normal(parameters.shape)).clamp(-1, 1)

    def mode(self, parameters: Tensor) -> Tensor:
        return parameters


@register("distribution", "dirichlet")
class Dirichlet(Distribution):
    """For a Simplex. Concentrations stay above 1, so the density is finite. The greedy action is the mean."""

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
        return self._family(parameters).sample().flatten(-2)

    def mode(self, parameters: Tensor) -> Tensor:
        return self._family(parameters).mean.flatten(-2)

    def log_prob(self, parameters: Tensor, action: Tensor) -> Tensor:
        shares = torch.unflatten(action.clamp(min=1e-12), -1, (-1, self.shape[-1]))
        log_prob: Tensor = self._family(parameters).log_prob(shares)  # type: ignore[no-untyped-call]
        return log_prob.sum(-1)

    def entropy(self, parameters: Tensor) -> Tensor:
        entropy: Tensor = self._family(parameters).entropy()  # type: ignore[no-untyped-call]
        return entropy.sum(-1)
