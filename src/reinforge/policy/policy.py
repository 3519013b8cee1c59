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
from reinforge.policy.temperature import checked_temperature
from reinforge.spaces import AgentSpec
from reinforge.spaces.leaves import Array

MOST_SIMULATIONS = 100_000


def _is_whole(number: object) -> bool:
    return isinstance(number, int | np.integer) and not isinstance(number, bool)


def refuse_bad_explore(explore: object) -> None:
    """Raises unless it is true or false. A rate such as 0.01 would count as true, and sample every action."""
    if not isinstance(explore, int | np.integer | np.bool_) or explore not in (0, 1):
        raise InputError(f"explore should be True or False, but is {explore!r:.80}. An actor also takes a temperature.")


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

    def learned_rewards(self, rewards: Array) -> Array:
        """Returns the env's rewards in the units of the learned values."""
        shaped = self.connectors.shape_reward(rewards)
        if self.reward_scale != 1:
            return shaped / self.reward_scale
        return shaped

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

    def searching_stepper(self, simulations: int, temperature: float, noise: Noise) -> Stepper:
        """Returns the policy as the guide of a search."""
        raise InputError("simulations: a language model cannot guide a search.")

    def new_noise(self, seed: int | None = None) -> Noise:
        """Returns random numbers for a stepper, which are unpredictable unless there is a seed."""
        return Noise(secrets.randbits(62) if seed is None else seed).to(self.device)

    def actor(
        self,
        explore: bool = False,
        seed: int | None = None,
        batch: int | None = None,
        *,
        temperature: float | None = None,
        simulations: int = 0,
    ) -> Actor:
        """Returns an actor for one agent or a `batch` of them. It takes the best action, or samples with `explore`.

        A `temperature` lies between those: 0 is greedy, 1 samples as the policy does, and more is ever more random.
        With `simulations`, the actor searches before each action, in copies of the env that `act` is given.
        """
        refuse_bad_explore(explore)
        if batch is not None and not (_is_whole(batch) and batch >= 1):
            raise InputError(f"batch should be the number of agents, but is {batch!r:.80}.")
        if not (_is_whole(simulations) and 0 <= simulations <= MOST_SIMULATIONS):
            raise InputError(f"simulations should be from 0 to {MOST_SIMULATIONS:,}, but is {simulations!r:.80}.")
        if temperature is not None:
            temperature = checked_temperature(temperature)
            if explore:
                raise InputError("explore means a temperature of 1, so give only one of the two.")
        noise = self.new_noise(seed)
        if simulations:
            if batch is not None:
                raise InputError("batch does not apply with simulations. Let one actor search in each env in turn.")
            return Actor(self.searching_stepper(int(simulations), temperature or float(explore), noise))
        stepper = self.stepper(explore, noise, batch)
        return Actor(stepper.at_temperature(temperature) if temperature else stepper)
