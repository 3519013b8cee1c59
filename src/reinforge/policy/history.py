"""Connectors that add an agent's recent past to its observation: frames, its last action and its last reward."""

import numpy as np
import torch
from gymnasium import spaces as gym_spaces
from torch import Tensor

from reinforge.capture.named import Tensors
from reinforge.core.errors import SettingsError
from reinforge.core.registry import register
from reinforge.core.settings import Count
from reinforge.policy.connectors import Connector, Spaces, select_inputs
from reinforge.spaces.leaves import Array, Items, Space, choices


def _stacked(space: Space, frames: int) -> Space:
    def repeat(values: Array) -> Array:
        return np.stack([values] * frames)

    if isinstance(space, gym_spaces.Box):
        return gym_spaces.Box(repeat(space.low), repeat(space.high), dtype=np.dtype(space.dtype).type)
    if isinstance(space, gym_spaces.MultiBinary):
        return gym_spaces.MultiBinary((frames, *space.shape))
    start, count = np.stack(choices(space) or ())
    return gym_spaces.MultiDiscrete(repeat(count), np.dtype(space.dtype).type, start=repeat(start))


@register("connector", "frame_stack")
class FrameStack(Connector):
    """Stacks the last `frames` values on a new first axis, oldest first. An episode's first value fills the stack."""

    def __init__(self, spaces: Spaces, frames: Count = 4, keys: tuple[str, ...] | None = None) -> None:
        super().__init__(spaces)
        self.names = select_inputs(spaces, keys, list(spaces), "frame_stack")
        for name in self.names:
            space = spaces[name]
            if isinstance(space, Items):
                raise SettingsError(
                    f"connectors: frame_stack cannot stack {space.within[0].name}, whose items differ from step to "
                    "step. Give it the `keys` of the other inputs, or use network.memory."
                )
        self.spaces |= {name: _stacked(spaces[name], frames) for name in self.names}

    def initial_state(self) -> Tensors:
        stacks = {name: np.zeros(self.spaces[name].shape or (), self.spaces[name].dtype) for name in self.names}
        return {name: torch.from_numpy(stack) for name, stack in stacks.items()} | {"started": torch.tensor(False)}

    def forward(self, inputs: Tensors, state: Tensors) -> tuple[Tensors, Tensors]:
        stacks = {}
        for name in self.names:
            newest = inputs[name][:, None]
            started = state["started"].reshape(-1, *[1] * (newest.ndim - 1))
            stacks[name] = torch.where(started, torch.cat([state[name][:, 1:], newest], 1), newest)
        return stacks, stacks | {"started": torch.ones_like(state["started"])}


@register("connector", "previous_action")
class PreviousAction(Connector):
    """Adds the agent's last action, encoded and followed by a 1. Before its first action, the whole input is 0."""

    def __init__(self, spaces: Spaces, action_size: int) -> None:
        super().__init__(spaces)
        self._size = action_size + 1
        self.spaces["previous_action"] = gym_spaces.Box(-np.inf, np.inf, (self._size,))

    def initial_state(self) -> Tensors:
        return {"action": torch.zeros(self._size)}

    def forward(self, inputs: Tensors, state: Tensors) -> tuple[Tensors, Tensors]:
        return {"previous_action": state["action"]}, state

    def after_action(self, state: Tensors, action: Tensor) -> Tensors:
        return {"action": torch.cat([action, torch.ones_like(action[:, :1])], 1)}


@register("connector", "previous_reward")
class PreviousReward(Connector):
    """Adds the reward since the agent's last action, as the env gave it. Before its first action, that is 0."""

    reads_reward = True

    def __init__(self, spaces: Spaces) -> None:
        super().__init__(spaces)
        self.spaces["previous_reward"] = gym_spaces.Box(-np.inf, np.inf, (1,))

    def forward(self, inputs: Tensors, state: Tensors) -> tuple[Tensors, Tensors]:
        return {"previous_reward": inputs["reward"][:, None]}, state
