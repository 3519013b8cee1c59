"""One step of acting, as a plain function of tensors. Training, evaluation and deployment all run this one."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from reinforge.capture import DeviceForUsers, Noise
from reinforge.capture.named import Tensors
from reinforge.core.errors import SettingsError
from reinforge.policy.exploration import Exploration, Situation
from reinforge.policy.network import PolicyNetwork
from reinforge.policy.networks.encoders import zeros_for
from reinforge.policy.networks.joint import JointDistribution
from reinforge.policy.networks.modes import evaluating, weight_noise
from reinforge.policy.networks.team import PRESENT
from reinforge.policy.temperature import TEMPERATURE, tempered

EXPLORATION = "exploration/"
"""This precedes the names of the exploration's part of an agent's state."""


class Acting:
    """Chooses actions for a batch of agents. Inputs and outputs are named tensors [batch, ...].

    `num_envs` is the number of envs that collect for training, or None outside training. In training, the input `world`
    holds each row's env index, and a critic's memory is stepped as well.
    """

    def __init__(
        self, policy: PolicyNetwork, exploration: Exploration, noise: Noise, num_envs: int | None = None
    ) -> None:
        self.policy = policy
        self.exploration = exploration
        self.noise = noise
        self._num_envs = num_envs
        self._on_device = DeviceForUsers(policy, exploration)
        self.training = num_envs is not None
        self._explorer_state = exploration.initial_state()
        self.initial_state = policy.connectors.initial_state() | policy.initial_memory(critic=self.training)
        self.initial_state |= {EXPLORATION + name: value for name, value in self._explorer_state.items()}
        self.input_names = list(policy.spec.actor_spaces)
        if "critic_memory" in self.initial_state:
            self.input_names += policy.spec.critic_spaces
        if policy.spec.agent.mask:
            self.input_names.append("mask")
        if policy.connectors.reads_reward:
            self.input_names.append("reward")
        if policy.team:
            self.input_names.append(PRESENT)
        self.fewest_rows = policy.team.members if policy.team else 1
        """A batch has a multiple of this many rows."""

    def blank_inputs(self, rows: int) -> Tensors:
        """Returns inputs and state that have the right shapes and dtypes."""
        spec = self.policy.spec
        known = zeros_for(spec.actor_spaces | spec.critic_spaces, rows)
        known |= {"mask": torch.ones(rows, spec.agent.mask_size, dtype=torch.bool), "reward": torch.zeros(rows)}
        known[PRESENT] = torch.ones(rows, dtype=torch.bool)
        inputs = {name: known[name] for name in self.input_names}
        inputs |= {name: value.expand(rows, *value.shape).clone() for name, value in self.initial_state.items()}
        return {name: value.to(self.policy.device) for name, value in inputs.items()}

    def example(self) -> Tensors:
        """Returns one row of the exploration's output, which shows each column's shape and dtype."""
        with self._in_mode():
            chosen = self._choose(self.blank_inputs(self.fewest_rows), Noise(0).to(self.policy.device))[0]
        taken = chosen.keys() & {*self.policy.input_names, *self.input_names}
        if taken:
            raise SettingsError(f"'{taken.pop()}' is both an input of the policy and an output of the exploration")
        return {name: column[:1] for name, column in chosen.items()}

    @contextmanager
    def _in_mode(self) -> Iterator[None]:
        policy = self.policy
        with self._on_device(policy.device), evaluating(policy, but=policy.connectors if self.training else None):
            yield

    @torch.no_grad()
    def observe(self, inputs: Tensors) -> Tensors:
        """Returns the inputs that stateful connectors change, for a row on which no action is taken."""
        with self._in_mode():
            return self.policy.connectors.observe(inputs, inputs)[0]

    @torch.no_grad()
    def _choose(self, inputs: Tensors, noise: Noise) -> tuple[Tensors, Tensors, Tensors, Tensor, JointDistribution]:
        """Returns the exploration's columns, the changed inputs, the next state, the features and the distribution."""
        policy = self.policy
        changed, state = policy.connectors.observe(inputs, inputs)
        sequence = {name: value[None] for name, value in (inputs | changed).items()}
        with weight_noise(noise if self.training else None):
            features, memory = policy.features(sequence, inputs)
            distribution = policy.distribution(features[0], inputs)
        if TEMPERATURE in inputs:
            distribution = tempered(distribution, inputs[TEMPERATURE])
        if "critic_memory" in self.initial_state:
            memory |= policy.critic_features(sequence, inputs)[1]
        if "world" in inputs:
            env_index = inputs["world"].float()[:, None]
        else:
            env_index = torch.zeros_like(features[0, :, :1])
        own = {name: inputs[EXPLORATION + name] for name in self._explorer_state}
        situation = Situation(noise, env_index / max((self._num_envs or 1) - 1, 1), own, sequence, inputs)
        chosen: Tensors = self.exploration(distribution, situation)
        if state:
            state = policy.connectors.after_action(state, policy.head.encode(chosen))
        state = state | memory | {EXPLORATION + name: value for name, value in own.items()}
        return chosen, changed, state, features[0], distribution

    def __call__(self, inputs: Tensors) -> Tensors:
        """Returns the columns that a rollout stores, the env's action (`env/...`) and the next state (`next/...`)."""
        return self.step(inputs)[0]

    def step(self, inputs: Tensors) -> tuple[Tensors, Tensor, JointDistribution]:
        """Returns the outputs of a call, with the policy's features [batch, size] and its distribution."""
        with self._in_mode():
            chosen, changed, state, features, distribution = self._choose(inputs, self.noise)
            for_env = {f"env/{name}": value for name, value in self.policy.head.to_env(chosen).items()}
        following = {f"next/{name}": value for name, value in state.items()}
        return changed | chosen | for_env | following, features, distribution
