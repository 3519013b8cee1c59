"""Transforms between env and policy."""

from collections.abc import Mapping

import numpy as np
import torch
from gymnasium import spaces as gym_spaces
from torch import Tensor, nn

from reinforge.capture.named import Tensors
from reinforge.core.errors import SettingsError
from reinforge.core.parts import register
from reinforge.core.settings import Count, Positive, suggestion
from reinforge.core.spaces import Array, Space, choices, is_image
from reinforge.policy.moments import ScaleFreeMeanStd

Spaces = Mapping[str, Space]
REWARD_SHAPERS = {"scale_reward", "clip_reward"}


class Connector(nn.Module):
    """Changes or adds inputs, which are flat and named (`observation`, `observation/position`), or reshapes rewards.

    Override what you need. If you change an input's shape or dtype, or add one, set its entry in `self.spaces`.
    `self.training` is false in evaluation and deployment. Buffers are saved with the policy.
    """

    _captured_methods = ("after_action",)
    reads_reward = False
    """Whether `forward` needs `inputs["reward"]`, the reward since the agent's last action."""

    def __init__(self, spaces: Spaces) -> None:
        super().__init__()
        self.spaces = dict(spaces)

    def initial_state(self) -> Tensors:
        """One agent's state when its episode starts."""
        return {}

    def forward(self, inputs: Tensors, state: Tensors) -> tuple[Tensors, Tensors]:
        """One step for a batch: the inputs that change or are new, and the next state."""
        return {}, state

    def after_action(self, state: Tensors, action: Tensor) -> Tensors:
        """The state once the agent has acted. The action is encoded as one vector."""
        return state

    def fit(self, inputs: Tensors) -> None:
        """Updates statistics from a rollout's inputs, once that rollout has been learned from."""

    def fit_returns(self, returns: Array) -> None:
        """Updates statistics from a rollout's discounted returns so far, before it is learned from."""

    def shape_reward(self, reward: Array) -> Array:
        """The rewards as the algorithm gets them."""
        return reward


def _selected(spaces: Spaces, keys: tuple[str, ...] | None, default: list[str], owner: str) -> list[str]:
    """The inputs that `keys` name, in full or as they stand in the observation. A key covers all that it nests."""
    names: list[str] = []
    for key in keys or ():
        roots = (f"{key}/", f"observation/{key}/")
        if not (found := [name for name in spaces if f"{name}/".startswith(roots)]):
            raise SettingsError(f"connectors: {owner} finds no input '{key}'. {suggestion(key, spaces)}")
        names += found
    return default if keys is None else list(dict.fromkeys(names))


def _boxes(spaces: Spaces, keys: tuple[str, ...] | None, owner: str, integers: bool = True) -> list[str]:
    boxes = [name for name, space in spaces.items() if isinstance(space, gym_spaces.Box)]
    default = [
        name
        for name in boxes
        if name != "previous_action" and not is_image(spaces[name]) and (integers or spaces[name].dtype.kind == "f")  # type: ignore[union-attr]
    ]
    names = _selected(spaces, keys, default, owner)
    if others := [name for name in names if name not in boxes]:
        raise SettingsError(f"connectors: {owner} takes Box inputs, but {others[0]} is {spaces[others[0]]}")
    return names


@register("connector", "normalize")
class Normalize(Connector):
    """Standardises Box inputs other than images by their running mean and deviation, then clips them."""

    def __init__(
        self, spaces: Spaces, keys: tuple[str, ...] | None = None, limit: Positive = 10.0, integers: bool = True
    ) -> None:
        super().__init__(spaces)
        self.names, self.limit = _boxes(spaces, keys, "normalize", integers), limit
        self.statistics = {name: ScaleFreeMeanStd(spaces[name].shape or (), spaces[name].dtype) for name in self.names}
        self.moments = nn.ModuleList(self.statistics.values())
        self.spaces |= {name: gym_spaces.Box(-limit, limit, spaces[name].shape) for name in self.names}

    def forward(self, inputs: Tensors, state: Tensors) -> tuple[Tensors, Tensors]:
        standardized = {name: moments.standardize(inputs[name]) for name, moments in self.statistics.items()}
        return {name: values.clamp(-self.limit, self.limit) for name, values in standardized.items()}, state

    def fit(self, inputs: Tensors) -> None:
        for name, moments in self.statistics.items():
            moments.update(inputs[name].numpy(force=True))


@register("connector", "clip")
class Clip(Connector):
    """Clips Box inputs other than images."""

    def __init__(self, spaces: Spaces, low: float = -10, high: float = 10, keys: tuple[str, ...] | None = None) -> None:
        super().__init__(spaces)
        if low >= high:
            raise SettingsError(f"connectors: clip needs low below high, but they are {low} and {high}")
        self.names, self.low, self.high = _boxes(spaces, keys, "clip"), low, high
        self.spaces |= {name: gym_spaces.Box(low, high, spaces[name].shape) for name in self.names}

    def forward(self, inputs: Tensors, state: Tensors) -> tuple[Tensors, Tensors]:
        return {name: inputs[name].float().clamp(self.low, self.high) for name in self.names}, state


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
    """Stacks the last `frames` values on a new first axis, oldest first. An episode's first one fills the stack."""

    def __init__(self, spaces: Spaces, frames: Count = 4, keys: tuple[str, ...] | None = None) -> None:
        super().__init__(spaces)
        self.names = _selected(spaces, keys, list(spaces), "frame_stack")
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
    """Adds the agent's last action, encoded and followed by a 1. Before its first action, all is 0."""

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


@register("connector", "scale_reward")
class ScaleReward(Connector):
    """Multiplies rewards by `factor`. Without one, divides them by the spread of discounted returns and clips them."""

    def __init__(self, spaces: Spaces, factor: Positive | None = None, limit: Positive | None = None) -> None:
        super().__init__(spaces)
        if factor is not None and limit is not None:
            raise SettingsError("connectors: scale_reward's limit does not apply with a factor. Add clip_reward.")
        self.factor, self.limit = factor, limit or 10.0
        self.returns = ScaleFreeMeanStd()

    def fit_returns(self, returns: Array) -> None:
        self.returns.update(returns)

    def shape_reward(self, reward: Array) -> Array:
        if self.factor is not None:
            return reward * self.factor
        # Equal returns, as in a one-step task with a constant reward, have no spread to go by.
        spread = max(float(self.returns.deviation), 0.1 * abs(float(self.returns.mean)))
        shaped: Array = (reward / spread).clip(-self.limit, self.limit)
        return shaped


@register("connector", "clip_reward")
class ClipReward(Connector):
    def __init__(self, spaces: Spaces, limit: Positive = 1.0) -> None:
        super().__init__(spaces)
        self.limit = limit

    def shape_reward(self, reward: Array) -> Array:
        clipped: Array = reward.clip(-self.limit, self.limit)
        return clipped
