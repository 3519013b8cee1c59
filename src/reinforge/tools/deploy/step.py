"""One step of the greedy actor, with its preprocessing and memory. Every kind of exported file computes this."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from reinforge.capture import Noise
from reinforge.capture.named import Tensors
from reinforge.core.errors import SettingsError
from reinforge.envs.tensor.checks import torch_dtype
from reinforge.policy import NetworkPolicy
from reinforge.policy.acting import Acting
from reinforge.policy.exploration import Greedy
from reinforge.policy.networks.team import PRESENT
from reinforge.spaces.json_form import space_to_json
from reinforge.spaces.leaves import Items, child_name, has_ragged_column, item_space
from reinforge.tools.deploy.float32 import WithoutFloat64, narrow_policy, narrowed
from reinforge.tools.deploy.pointers import AnyLength
from reinforge.tools.deploy.reasons import PROBABILITIES, VALUE, Reasons

START = "episode_start"
MEANINGS = {
    "observation": "as the env gives it",
    "action_mask": "true for each legal value, in the order of the action space; a dependent mask row by row",
    "reward": "the reward since the agent's last action",
    START: "true at an episode's first step, where state and reward are ignored",
    PRESENT: "true for each member of the team that acts",
    "state": "the next_state output of the step before; zeros will do at an episode's start",
    "action": "the greedy action, as the env takes it",
    PROBABILITIES: "the probability of each choice of a discrete action",
    VALUE: "the expected discounted return, in the units of the env's rewards",
    "next_state": "for the next step's state input",
}


def kind_of(name: str) -> str:
    """Returns the key of an input or output in `MEANINGS`, such as `state` for `state/memory`."""
    return name.partition("/")[0]


class OneStep(nn.Module):
    """One greedy acting step as a module, with the input and output names that an exported file has.

    `batch` fixes the number of rows. With `float32`, inputs and outputs of every type are float32, and the policy is
    changed so that it needs no float64. `wrappers` are those of the env, which the step does not contain.
    `outputs` names the further ones that it has.
    """

    def __init__(
        self,
        policy: NetworkPolicy,
        batch: int | None,
        float32: bool,
        wrappers: Sequence[str],
        outputs: Sequence[str] = (),
    ) -> None:
        super().__init__()
        # A team's file has one row for each of its members.
        if policy.team:
            if batch not in (None, policy.team.members):
                raise SettingsError(f"batch: a team's file has one row for each of its {policy.team.members} members")
            batch = policy.team.members
        self.reasons = Reasons(policy, outputs)
        if float32:
            narrow_policy(policy)
            narrow_policy(self.reasons)
        self.policy = policy
        self.float32 = float32
        self.wrappers = wrappers
        self.has_fixed_batch = batch is not None
        # From an example of one row, PyTorch would conclude that the size is fixed.
        self.rows = batch or 2
        self.any_length = AnyLength(policy)
        self._acting = Acting(self.any_length.policy, Greedy(), Noise(0))
        acting = Acting(policy, Greedy(), Noise(0))
        public = {"mask": "action_mask"} | {name: f"state/{name}" for name in acting.initial_state}
        self._private = {outer: inner for inner, outer in public.items()}
        self.example = {public.get(name, name): value for name, value in acting.blank_inputs(self.rows).items()}
        if acting.initial_state or policy.connectors.reads_reward:
            self.example[START] = torch.ones(self.rows, dtype=torch.bool)
        self._dtypes = [value.dtype for value in self.example.values()]
        self._fresh = dict(self._acting.initial_state)
        if policy.connectors.reads_reward:
            self._fresh["reward"] = torch.tensor(0.0)
        if float32:
            self.example = {name: value.float() for name, value in self.example.items()}
            self._fresh = {name: value.to(narrowed(value.dtype)) for name, value in self._fresh.items()}
        self.item_axes = {
            name: len(space.axes)
            for name, space in policy.spec.actor_spaces.items()
            if isinstance(space, Items) and has_ragged_column(space)
        }
        """The number of item axes of each ragged input, which follow the batch axis and may have any size."""
        if self.any_length.has_open_mask:
            self.item_axes["action_mask"] = 1
        self.output_names = [*policy.head.by_leaf, *(f"next_state/{name}" for name in acting.initial_state)]
        self.output_names += self.reasons.names

    def forward(self, tensors: list[Tensor]) -> tuple[Tensor, ...]:
        if self.float32:
            tensors = [value.to(narrowed(dtype)) for value, dtype in zip(tensors, self._dtypes, strict=True)]
        inputs = {self._private.get(name, name): value for name, value in zip(self.example, tensors, strict=True)}
        with WithoutFloat64() if self.float32 else nullcontext():
            outputs = self._act(inputs)
        leaves = self.policy.spec.agent.action_leaves
        actions = [outputs[f"env/{leaf.name}"] for leaf in leaves]
        state = [outputs[f"next/{name}"] for name in self._acting.initial_state]
        reasons = [outputs[name] for name in self.reasons.names]
        if self.float32:
            return tuple(value.float() for value in (*actions, *state, *reasons))
        dtypes = [torch_dtype(leaf.dtype) for leaf in leaves]
        return *(action.to(dtype) for action, dtype in zip(actions, dtypes, strict=True)), *state, *reasons

    def _act(self, inputs: Tensors) -> Tensors:
        for name, initial in self._fresh.items():
            start = inputs[START].reshape(-1, *[1] * initial.ndim)
            inputs[name] = torch.where(start, initial, inputs[name])
        guards = self.any_length.guards(inputs)
        if self.any_length.has_open_mask:
            inputs["mask"] = self.any_length.padded_mask(inputs["mask"])
        outputs, features, distribution = self._acting.step(inputs)
        outputs |= self.reasons(inputs, outputs, features, distribution)
        return outputs | {f"env/{leaf}": outputs[f"env/{leaf}"] + zeros for leaf, zeros in guards.items()}

    def description(self) -> dict[str, Any]:
        """Returns the file's metadata, with the shape, type and meaning of each input and output."""
        with torch.no_grad():
            outputs = dict(zip(self.output_names, self(list(self.example.values())), strict=True))
        agent = self.policy.spec.agent
        leaves = *agent.observation_leaves, *agent.action_leaves
        spaces = {leaf.name: space_to_json(item_space(leaf.space)) for leaf in leaves}
        words = {}
        if agent.columns:
            for part in ("observation", "action"):
                for column in getattr(agent.columns, part):
                    if column.words:
                        words[part if part in spaces else child_name(part, column.name)] = column.words
        batch = self.rows if self.has_fixed_batch else "batch"

        def described(name: str, tensor: Tensor) -> dict[str, Any]:
            axes = self.item_axes.get(name, 0)
            entry: dict[str, Any] = {
                "shape": [batch, *["items"] * axes, *tensor.shape[1 + axes :]],
                "dtype": tensor.numpy().dtype.name,
                "meaning": MEANINGS[kind_of(name)],
            }
            if name in spaces:
                entry["space"] = spaces[name]
            if name in words:
                entry["words"] = words[name]
            return entry

        description: dict[str, Any] = {
            "inputs": {name: described(name, tensor) for name, tensor in self.example.items()},
            "outputs": {name: described(name, tensor) for name, tensor in outputs.items()},
            "wrappers": list(self.wrappers),
        }
        if agent.columns:
            description["columns"] = agent.columns.model_dump()
        if self.policy.team:
            description["team"] = list(self.policy.spec.agents)
        return description
