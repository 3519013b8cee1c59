"""What every kind of policy offers to training, storage and deployment."""

import secrets
from abc import ABC, abstractmethod
from typing import Literal, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from reinforge.capture import Noise
from reinforge.capture.named import Tensors
from reinforge.core.errors import InputError
from reinforge.policy.actor import Actor
from reinforge.policy.attributes import Snapshot
from reinforge.policy.connectors import Pipeline
from reinforge.policy.networks.spec import PolicySpec
from reinforge.policy.stepper import Stepper
from reinforge.spaces import AgentSpec


class DeployedCritic(NamedTuple):
    """The critic that an objective declares, from which an actor computes values. `values.py` makes and runs it."""

    kind: Literal["state", "action"]
    """Whether it values the state, or the action that is taken in it."""
    weights: Tensors


class Policy(nn.Module, ABC):
    """A trained policy, with its observation statistics. It is an `nn.Module`, and `actor()` makes it act."""

    is_capturable = True
    reward_scale = 1.0
    """What the learner divides rewards by after the connectors. It is 1 unless they are very large or very small."""
    connectors: Pipeline
    """The transforms of observations and rewards."""
    critic_connectors: Pipeline
    """The transforms of the inputs that only a critic sees."""

    def __init__(self, spec: PolicySpec, trust_code: bool) -> None:
        super().__init__()
        self.spec = spec
        self.trusts_code = trust_code
        self.deployed_critic: DeployedCritic | None = None

    @property
    @abstractmethod
    def actor_parts(self) -> dict[str, nn.Module]:
        """The modules whose weights decide the actions."""

    @property
    @abstractmethod
    def device(self) -> torch.device: ...

    @property
    @abstractmethod
    def input_names(self) -> list[str]:
        """The table columns that the actor reads."""

    @property
    @abstractmethod
    def action_names(self) -> list[str]:
        """The table columns that hold the action."""

    @property
    @abstractmethod
    def saved_parameters(self) -> list[Tensor]:
        """The parameters that a snapshot holds."""

    @abstractmethod
    def snapshot(self) -> Snapshot:
        """Returns all that another policy with the same spec needs to become this one. Tensors are not copied."""

    @abstractmethod
    def load_snapshot(self, snapshot: Snapshot) -> None: ...

    def refuse_unsaved_state(self) -> None:
        """Raises if something has changed that a snapshot cannot hold."""

    def fitted_to(self, env: AgentSpec) -> Self:
        """Returns a policy with these weights for an env's spaces if one can be made, and otherwise this one."""
        return self

    @property
    def parameter_count(self) -> int:
        """The number of weights that decide the actions."""
        return sum(weights.numel() for part in self.actor_parts.values() for weights in part.parameters())

    @abstractmethod
    def describe(self, name: str) -> list[str]:
        """Returns the lines that `reinforge check` prints about the policy."""

    @abstractmethod
    def stepper(self, explore: bool, noise: Noise, batch: int | None = None, values: bool = True) -> Stepper:
        """Returns the policy as it is deployed. Without `values`, it runs no critic."""

    def new_noise(self, seed: int | None = None) -> Noise:
        """Returns random numbers for a stepper, which are unpredictable unless there is a seed."""
        return Noise(secrets.randbits(62) if seed is None else seed).to(self.device)

    def actor(self, explore: bool = False, seed: int | None = None, batch: int | None = None) -> Actor:
        """Returns an actor for one agent or a `batch` of them. It takes the best action, or samples with `explore`."""
        is_count = isinstance(batch, int | np.integer) and not isinstance(batch, bool) and batch >= 1
        if batch is not None and not is_count:
            raise InputError(f"batch should be the number of agents, but is {batch!r:.80}.")
        return Actor(self.stepper(explore, self.new_noise(seed), batch))
