"""The base class of envs that are written as PyTorch functions."""

from typing import Any

from torch import Tensor

from reinforge.capture import Noise
from reinforge.spaces.leaves import Space


class TensorEnv:
    """A whole batch of envs, as pure PyTorch functions. It is captured together with the policy.

    A subclass sets the spaces and defines the three methods. Reinforge resets finished envs, applies the time limit and
    saves the state. Every tensor has one row for each env. Take random numbers from `noise.uniform(shape)` and
    `noise.normal(shape)`, so that a run repeats and resumes exactly.
    """

    _captured_methods = ("initial_state", "transition", "observe")

    observation_space: Space
    """The observation space of one env. An action mask goes into a Dict, under the key `action_mask`."""
    action_space: Space
    """The action space of one env."""
    max_steps: int | None = None
    """The number of steps after which an episode is truncated, or None for no limit."""

    def initial_state(self, count: int, noise: Noise) -> dict[str, Tensor]:
        """Returns the first states of `count` new episodes, as a dict of tensors [count, ...]."""
        raise NotImplementedError

    def transition(
        self, state: dict[str, Tensor], action: Any, noise: Noise
    ) -> tuple[dict[str, Tensor], Tensor, Tensor]:
        """Returns the next state, the rewards [count] and `terminated` [count]. The action is nested as its space."""
        raise NotImplementedError

    def observe(self, state: dict[str, Tensor]) -> Any:
        """Returns the observations [count, ...], nested as their space."""
        raise NotImplementedError
