"""One step of acting, as a plain function of tensors. Training, evaluation and deployment all run this one."""

from typing import TYPE_CHECKING

import torch

from reinforge.capture import Noise
from reinforge.policy.exploration import Exploration, Situation
from reinforge.steps import Tensors

if TYPE_CHECKING:
    from reinforge.policy.policy import Policy


class Acting:
    """Inputs and outputs are named tensors [batch, ...]. With `training`, a critic's memory is stepped as well."""

    def __init__(self, policy: "Policy", exploration: Exploration, noise: Noise, training: bool) -> None:
        self.policy, self.exploration, self.noise, self.training = policy, exploration, noise, training
        self.initial_state = policy.connectors.initial_state() | policy.initial_memory(critic=training)
        self.input_names = [
            *policy.spec.actor_spaces,
            *(policy.spec.critic_spaces if "critic_memory" in self.initial_state else ()),
            *(["mask"] if policy.spec.agent.mask else ()),
            *(["reward"] if policy.connectors.reads_reward else ()),
        ]

    @torch.no_grad()
    def example(self) -> Tensors:
        """One row of what the exploration returns, which shows each column's shape and dtype."""
        policy = self.policy
        distribution = policy.head(torch.zeros(1, policy.body.size, device=policy.device), None)
        chosen: Tensors = self.exploration(distribution, Situation(Noise(0).to(policy.device)))
        return chosen

    def _set_modes(self) -> None:
        self.policy.eval()
        self.policy.connectors.train(self.training)

    @torch.no_grad()
    def observe(self, inputs: Tensors) -> Tensors:
        """The inputs that stateful connectors change, for a row on which nobody acts."""
        self._set_modes()
        return self.policy.connectors.observe(inputs, inputs)[0]

    @torch.no_grad()
    def __call__(self, inputs: Tensors) -> Tensors:
        """From inputs and state to what a table stores, the env's action (`env/...`) and the state (`next/...`)."""
        self._set_modes()
        policy = self.policy
        changed, state = policy.connectors.observe(inputs, inputs)
        window = {name: value[None] for name, value in (inputs | changed).items()}
        features, memory = policy.features(window, inputs)
        if "critic_memory" in self.initial_state:
            memory |= policy.critic_features(window, inputs)[1]
        chosen: Tensors = self.exploration(policy.head(features[0], inputs.get("mask")), Situation(self.noise))
        if state:
            state = policy.connectors.after_action(state, policy.head.encode(chosen))
        for_env = {f"env/{name}": value for name, value in policy.head.to_env(chosen).items()}
        return changed | chosen | for_env | {f"next/{name}": value for name, value in (state | memory).items()}
