"""The base class of action distributions, and the distributions over discrete actions."""

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from reinforge.capture import Noise
from reinforge.core.errors import SettingsError
from reinforge.core.registry import register
from reinforge.spaces.leaves import Space, choices

ILLEGAL = -1e30
"""The score of a masked action. It is finite, so that a probability of 0 times it is 0."""


def is_legal(scores: Tensor) -> Tensor:
    """Returns which choices are not masked."""
    return scores > ILLEGAL / 2


class Distribution(nn.Module):
    """The base class of distributions over one leaf of the action space.

    A subclass defines `size`, `sample`, `mode`, `log_prob` and `entropy`. These methods take the result of `prepare`,
    with any leading axes. An action is a vector [..., elements] in whatever units suit the distribution, and `to_env`
    turns it into a member of the space.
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
        """Whether this distribution can be used for the space."""
        return True

    def prepare(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        """Returns the parameters, from the network's outputs [..., size] and this leaf's part of the mask."""
        return outputs

    def sample(self, parameters: Tensor, noise: Noise) -> Tensor:
        """Returns a random action, drawn with `noise.uniform(shape)` or `noise.normal(shape)`."""
        raise NotImplementedError

    def mode(self, parameters: Tensor) -> Tensor:
        """Returns the greedy action."""
        raise NotImplementedError

    def log_prob(self, parameters: Tensor, action: Tensor) -> Tensor:
        """Returns the action's log-probability, summed over its elements."""
        raise NotImplementedError

    def entropy(self, parameters: Tensor) -> Tensor:
        """Returns the entropy, summed over the elements."""
        raise NotImplementedError

    def sampled_log_prob(self, parameters: Tensor, action: Tensor) -> Tensor:
        """Returns the log-probability with which `sample` gives the action, even where nothing can learn from it."""
        if self.has_density:
            return self.log_prob(parameters, action)
        return torch.full_like(action[..., 0].float(), torch.nan)

    @property
    def has_density(self) -> bool:
        """Whether the distribution defines `log_prob`."""
        return type(self).log_prob is not Distribution.log_prob

    def random(self, parameters: Tensor, noise: Noise) -> Tensor:
        """Returns a random legal action that ignores the policy. It is uniform where the space allows that."""
        return self.sample(parameters, noise)

    def random_log_prob(self, parameters: Tensor, action: Tensor) -> Tensor:
        """Returns the log-probability with which `random` gives the action."""
        return self.log_prob(parameters, action)

    def to_env(self, action: Tensor) -> Tensor:
        """Converts an action into a member of the space."""
        if self.shape:
            return action.reshape(*action.shape[:-1], *self.shape)
        return action[..., 0]

    def from_env(self, value: Tensor) -> Tensor:
        """Undoes `to_env` for a batch [rows, ...], so that a dataset's actions can be learned from."""
        action = value.reshape(len(value), -1).float()
        if type(self).from_env is Distribution.from_env and not self.to_env(action).float().allclose(value.float()):
            raise SettingsError(
                f"network.distribution: {type(self).__name__}.to_env changes the dataset's actions, so it needs a "
                "from_env that undoes it."
            )
        return action

    def encode(self, action: Tensor) -> Tensor:
        """Returns the action in the form in which a network takes it as an input."""
        return action.float()


def draw_softmax(scores: Tensor, noise: Noise) -> Tensor:
    """Draws an index [...] from the softmax of scores [..., choices], by the Gumbel-max trick."""
    gumbel = -(-noise.uniform(scores.shape).log()).log()
    return (scores + gumbel).argmax(-1)


class Choice(Distribution):
    """The base for discrete leaves. Parameters are scores [..., elements, choices], and actions are indices."""

    start: Tensor
    slot: Tensor
    real: Tensor
    outputs_per_choice = 1

    def __init__(self, space: Space) -> None:
        super().__init__(space)
        starts, counts = (array.ravel() for array in choices(space) or ())
        self.size = int(counts.sum())
        self.elements = len(counts)
        self.values = int(counts.max())
        real = np.arange(self.values) < counts[:, None]
        self._ragged = not real.all()
        self.register_buffer("start", torch.tensor(starts), persistent=False)
        self.register_buffer("slot", torch.tensor(real.cumsum() - 1), persistent=False)
        self.register_buffer("real", torch.tensor(real), persistent=False)

    @classmethod
    def fits(cls, space: Space) -> bool:
        return choices(space) is not None

    def scores(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        """Arranges flat outputs as [..., elements, choices], with `ILLEGAL` for the choices that are masked."""
        if mask is not None:
            outputs = torch.where(mask, outputs, ILLEGAL)
        if not self._ragged:
            return torch.unflatten(outputs, -1, (self.elements, self.values))
        spread = torch.unflatten(outputs.index_select(-1, self.slot), -1, self.real.shape)
        return torch.where(self.real, spread, ILLEGAL)

    def mode(self, parameters: Tensor) -> Tensor:
        return parameters.argmax(-1)

    def random(self, parameters: Tensor, noise: Noise) -> Tensor:
        return torch.where(is_legal(parameters), noise.uniform(parameters.shape), -1.0).argmax(-1)

    def random_log_prob(self, parameters: Tensor, action: Tensor) -> Tensor:
        return -is_legal(parameters).float().sum(-1).log().sum(-1)

    def one_hot(self, action: Tensor) -> Tensor:
        """Returns actions [..., elements] as booleans [..., elements, choices]."""
        return action[..., None] == torch.arange(self.values, device=action.device)

    def pick(self, scores: Tensor, action: Tensor) -> Tensor:
        """Returns the scores of the choices taken, summed over the elements."""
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
