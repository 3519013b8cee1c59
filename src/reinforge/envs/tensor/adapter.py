"""The adapter for a `TensorEnv`. It holds the state of all envs in tensors, and resets those that finish."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_any_only, tree_map_only

from reinforge.capture import DeviceForUsers, Noise
from reinforge.capture.named import Tensors, to_arrays
from reinforge.core.errors import CheckpointError
from reinforge.core.seeding import derive_seed
from reinforge.envs.adapter import Rows, StepResult
from reinforge.envs.opening import EnvOptions
from reinforge.envs.positions.tensors import TensorPosition
from reinforge.envs.tensor.batch import TensorBatch, where_rows
from reinforge.envs.tensor.checks import (
    attributes_of,
    batch_of,
    check_definition,
    flags_of,
    read_observation,
    read_state,
)
from reinforge.envs.tensor.env import TensorEnv
from reinforge.spaces import AgentSpec, SpaceViolation
from reinforge.spaces.leaves import Array
from reinforge.spaces.search_columns import POSITION

_MOVABLE = Tensor, nn.Module


class TensorEnvs(TensorBatch):
    """An adapter whose `advance` is a function of tensors alone, so that training captures it with the policy."""

    env: TensorEnv
    is_pure = True

    def __init__(self, env: TensorEnv, num_envs: int, seed: int, first_env: int, options: EnvOptions) -> None:
        check_definition(env)
        spec = AgentSpec.discover(env.observation_space, env.action_space, in_info=False, has_method=False)
        super().__init__(env, spec, num_envs, first_env)
        self._limit = options.max_steps
        self._gives_positions = options.info_columns.for_search
        self._seed = seed
        self._noise = Noise(seed)
        self._on_device = DeviceForUsers(env)
        with self._reporting(), torch.no_grad():
            state = read_state("initial_state", env.initial_state(num_envs, self._noise), num_envs, None)
            # An env may give one tensor under two names, or an expanded one, and each must be written in place.
            self._state = {name: part.clone(memory_format=torch.contiguous_format) for name, part in state.items()}
            self.ready = self._observe(self._state) | {"reward": torch.zeros(num_envs)}

    def to(self, device: torch.device) -> None:
        """Also moves the state, and the tensors and modules that the env holds, be it in lists or dicts."""
        super().to(device)
        self._state = {name: tensor.to(device) for name, tensor in self._state.items()}
        for name, value in attributes_of(self.env).items():
            if device.type != "cpu" and tree_any_only(_MOVABLE, lambda _: True, value):
                setattr(self.env, name, tree_map_only(_MOVABLE, lambda part: part.to(device), value))
        self._noise.to(device)

    @torch.no_grad()
    def _reset_all(self, clock: int) -> StepResult:
        self._noise.load_state_dict(Noise(derive_seed(self._seed, clock)).state_dict())
        with self._reporting(), self._on_device(self.rollout_step.device):
            fresh = self._fresh_state()
            for name, tensor in self._state.items():
                tensor.copy_(fresh[name])
            for name, tensor in self._observe(self._state).items():
                self.ready[name].copy_(tensor)
        return self.start()

    def _fresh_state(self) -> Tensors:
        state = self.env.initial_state(self.num_envs, self._noise)
        return read_state("initial_state", state, self.num_envs, self._state)

    def _observe(self, state: Tensors) -> Tensors:
        # It gets copies, so that scaling an observation in place does not change the state.
        observation = self.env.observe({name: tensor.clone() for name, tensor in state.items()})
        return read_observation(observation, self._spec, self.num_envs)

    @torch.no_grad()
    def advance(self, actions: Sequence[Tensor]) -> Tensors:
        count = self.num_envs
        with self._reporting():
            result = self.env.transition(dict(self._state), self._nested(actions), self._noise)
            if not isinstance(result, tuple | list) or len(result) != 3:
                raise SpaceViolation(f"transition should return (state, reward, terminated), not {result!r:.60}")
            state = read_state("transition", result[0], count, self._state)
            reward = batch_of("reward", result[1], (count,))
            terminated = flags_of("terminated", result[2], (count,))
            outcome = self._outcome(reward, terminated, self._observe(state))
            limit = min(filter(None, (self.env.max_steps, self._limit)), default=None)
            if limit:
                done = outcome["terminated"] | (outcome["length"] >= limit)
            else:
                done = terminated.clone()
            outcome["done"] = done

            # Every env gets a fresh state, used or not, since a recording cannot depend on which envs have finished.
            fresh = self._fresh_state()
            state = {name: where_rows(done, fresh[name], tensor) for name, tensor in state.items()}
            self._move_on(outcome, self._observe(state))
        for name, tensor in self._state.items():
            tensor.copy_(state[name])
        return outcome

    def step(self, actions: Sequence[Sequence[Array]]) -> StepResult:
        with self._on_device(self.rollout_step.device):
            return super().step(actions)

    def ready_rows(self) -> Rows:
        slots, columns = super().ready_rows()
        if self._gives_positions:
            columns[POSITION] = np.fromiter(TensorPosition.each_of(self.env, self._state), object)
        return Rows(slots, columns)

    def _configure(self, attributes: Mapping[str, Any]) -> None:
        super()._configure(attributes)
        check_definition(self.env)
        self.revision += 1

    def _tensors(self) -> dict[str, Tensors]:
        return {"state": self._state, "ready": self.ready, "episode": self._episode, "noise": self._noise.state_dict()}

    def state_dict(self) -> dict[str, Any]:
        arrays = {part: to_arrays(tensors) for part, tensors in self._tensors().items()}
        return {"clock": self.clock, "lasting": self.lasting_state()} | arrays

    def load_state_dict(self, state: Mapping[str, Any]) -> StepResult:
        self.clock = state["clock"]
        for part, tensors in self._tensors().items():
            stored = {name: tuple(array.shape) for name, array in state[part].items()}
            own = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
            if stored != own:
                raise CheckpointError(f"the env's {part} had the shapes {stored}, and now has {own}.")
            for name, tensor in tensors.items():
                tensor.copy_(torch.tensor(state[part][name]))
        return StepResult([self.ready_rows()])
