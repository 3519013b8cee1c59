"""The actor runs a policy for one agent, one observation at a time."""

import secrets
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from reinforge.capture import Noise
from reinforge.core.contract import ActionWriter, ObservationReader, SpaceViolation
from reinforge.core.contract.named import action_in_words, observation_in_space
from reinforge.core.contract.observations import read_reward
from reinforge.core.contract.spec import mask_in
from reinforge.core.errors import InputError
from reinforge.core.spaces import Arrays
from reinforge.policy.acting import Acting
from reinforge.policy.base import BasePolicy
from reinforge.policy.exploration import Greedy, Sample


class Actor:
    """Takes the env's observations and returns its actions. It holds one agent's memory."""

    def __init__(self, policy: BasePolicy, explore: bool, seed: int | None) -> None:
        agent = policy.spec.agent
        self._policy = policy
        noise = Noise(secrets.randbits(62) if seed is None else seed).to(policy.device)
        self._acting = Acting(policy, Sample() if explore else Greedy(), noise)
        self._reader = ObservationReader(agent, policy.spec.network.actor_leaves(agent))
        self._writer = ActionWriter(agent)
        self.reset()

    def reset(self) -> None:
        """Starts a new episode, in which the memory and the previous action are forgotten."""
        self._state = {name: value.to(self._policy.device) for name, value in self._acting.initial_state.items()}
        self._has_acted = False

    def act(self, observation: Any, reward: float | None = None, info: Mapping[str, Any] | None = None) -> Any:
        """Returns the action for this observation. Pass the last step's reward and info if the policy needs them."""
        agent = self._reader.spec
        try:
            return action_in_words(agent, self.act_in_spaces(observation_in_space(agent, observation), reward, info))
        except SpaceViolation as error:
            raise InputError(f"{error}{'' if str(error).endswith('?') else '.'}") from None

    def act_in_spaces(self, observation: Any, reward: float | None, info: Mapping[str, Any] | None) -> Any:
        """Works like `act`, but takes and returns a dataset's words as their indices."""
        columns = self._read(observation, reward, info)
        inputs = {name: torch.from_numpy(column).to(self._policy.device) for name, column in columns.items()}
        outputs = self._acting(inputs | {name: value[None] for name, value in self._state.items()})
        self._state = {name: outputs[f"next/{name}"][0] for name in self._state}
        self._has_acted = True
        (action,) = self._writer.split([outputs[f"env/{it}"].numpy(force=True) for it in self._policy.head.by_leaf])
        return int(action) if isinstance(action, np.integer) else action

    def _read(self, observation: Any, reward: float | None, info: Mapping[str, Any] | None) -> Arrays:
        if info is not None and not isinstance(info, Mapping):
            raise SpaceViolation(
                f"info should be a dict, such as {{'action_mask': mask}}, but is a {type(info).__name__}"
            )
        source = self._reader.spec.mask
        if source in ("info", "method") and mask_in(info) is None:
            origin = "env.action_masks()" if source == "method" else "mask"
            raise SpaceViolation(f"this policy was trained with an action mask. Pass info={{'action_mask': {origin}}}")
        if source is None and mask_in(info) is not None:
            raise SpaceViolation(
                "info holds an action mask, but this policy was trained without one and cannot respect it"
            )
        columns = self._reader.read(observation, info)
        if self._policy.connectors.reads_reward:
            if reward is None and self._has_acted:
                raise SpaceViolation(
                    "this policy sees the previous reward. Pass reward=..., or call reset() for a new episode"
                )
            columns["reward"] = np.array([read_reward(reward) if self._has_acted else 0], np.float32)
        return columns

    @property
    def state(self) -> Arrays:
        """A copy of all that the actor remembers of the episode. Assign it to continue from there."""
        arrays = {name: value.numpy(force=True).copy() for name, value in self._state.items()}
        return arrays | {"has_acted": np.array(self._has_acted)}

    @state.setter
    def state(self, state: Mapping[str, Any]) -> None:
        wanted, given = ({name: np.shape(value) for name, value in it.items()} for it in (self.state, state))
        if given != wanted:
            raise InputError(f"the state has the shapes {given}, but this actor's has {wanted}.")
        self._state = {name: torch.tensor(np.asarray(state[name])).to(value) for name, value in self._state.items()}
        self._has_acted = bool(state["has_acted"])
