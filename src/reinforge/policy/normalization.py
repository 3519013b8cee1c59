"""The connectors that normalise, scale and clip observations and rewards."""

import numpy as np
from gymnasium import spaces as gym_spaces
from torch import nn

from reinforge.capture.named import Tensors
from reinforge.core.errors import SettingsError
from reinforge.core.registry import register
from reinforge.core.settings import Positive
from reinforge.policy.connectors import Connector, Spaces, select_inputs
from reinforge.policy.outliers import AbsurdRewards
from reinforge.policy.statistics import ObservationStatistics, ScaleFreeMeanStd
from reinforge.spaces.leaves import Array, Items, Space, is_image, item_space


def _boxes(spaces: Spaces, keys: tuple[str, ...] | None, owner: str, integers: bool = True) -> list[str]:
    spaces = {name: item_space(space) for name, space in spaces.items()}
    boxes = [name for name, space in spaces.items() if isinstance(space, gym_spaces.Box)]
    default = [
        name
        for name in boxes
        if name != "previous_action" and not is_image(spaces[name]) and (integers or spaces[name].dtype.kind == "f")  # type: ignore[union-attr]
    ]
    names = select_inputs(spaces, keys, default, owner)
    others = [name for name in names if name not in boxes]
    if others:
        raise SettingsError(f"connectors: {owner} takes Box inputs, but {others[0]} is {spaces[others[0]]}")
    return names


def _bounded(space: Space, low: float, high: float) -> Space:
    box = gym_spaces.Box(low, high, item_space(space).shape)
    return Items(box, space.within) if isinstance(space, Items) else box


def _real_values(space: Space, inputs: Tensors, name: str) -> Array:
    """Returns an input's values, with one row for each item that exists if it is in a collection."""
    values = inputs[name].numpy(force=True)
    if not isinstance(space, Items):
        return values
    exists = space.within[-1].exists
    if exists:
        real: Array = values[inputs[exists].numpy(force=True) != 0]
        return real
    return values.reshape(-1, *values.shape[2:])


@register("connector", "normalize")
class Normalize(Connector):
    """Standardises Box inputs other than images by their running mean and deviation, then clips them.

    All items of a set share their statistics.
    """

    def __init__(
        self, spaces: Spaces, keys: tuple[str, ...] | None = None, limit: Positive = 10.0, integers: bool = True
    ) -> None:
        super().__init__(spaces)
        self.names = _boxes(spaces, keys, "normalize", integers)
        self.limit = limit
        boxes = {name: item_space(spaces[name]) for name in self.names}
        self.statistics = {name: ObservationStatistics(box.shape or (), box.dtype) for name, box in boxes.items()}
        self.moments = nn.ModuleList(self.statistics.values())
        self.spaces |= {name: _bounded(spaces[name], -limit, limit) for name in self.names}

    def forward(self, inputs: Tensors, state: Tensors) -> tuple[Tensors, Tensors]:
        standardized = {name: moments.standardize(inputs[name]) for name, moments in self.statistics.items()}
        return {name: values.clamp(-self.limit, self.limit) for name, values in standardized.items()}, state

    def fit(self, inputs: Tensors) -> None:
        for name, moments in self.statistics.items():
            moments.update(_real_values(self.spaces[name], inputs, name))


@register("connector", "clip")
class Clip(Connector):
    """Clips Box inputs other than images."""

    def __init__(self, spaces: Spaces, low: float = -10, high: float = 10, keys: tuple[str, ...] | None = None) -> None:
        super().__init__(spaces)
        if low >= high:
            raise SettingsError(f"connectors: clip needs low below high, but they are {low} and {high}")
        self.names = _boxes(spaces, keys, "clip")
        self.low = low
        self.high = high
        self.spaces |= {name: _bounded(spaces[name], low, high) for name in self.names}

    def forward(self, inputs: Tensors, state: Tensors) -> tuple[Tensors, Tensors]:
        return {name: inputs[name].float().clamp(self.low, self.high) for name in self.names}, state


@register("connector", "scale_reward")
class ScaleReward(Connector):
    """Multiplies rewards by `factor`. Without one, it divides them by the deviation of returns, and clips them."""

    def __init__(self, spaces: Spaces, factor: Positive | None = None, limit: Positive | None = None) -> None:
        super().__init__(spaces)
        if factor is not None and limit is not None:
            raise SettingsError("connectors: scale_reward's limit does not apply with a factor. Add clip_reward.")
        self.factor = factor
        self.limit = limit or 10.0
        self.returns = ScaleFreeMeanStd()
        self.absurd = AbsurdRewards()

    def note_rewards(self, rewards: Array) -> None:
        self.absurd.note(rewards)

    def fit_returns(self, returns: Array) -> None:
        largest = self.absurd.largest_usual_return
        if largest < np.inf:
            # An absurd reward among the very first was let in, as there was nothing to compare it with.
            if self.factor is None and self.reward_unit > 10 * largest:
                self.returns.forget()
            returns = np.where(np.abs(returns) > largest, 0, returns)
        self.returns.update(returns)

    @property
    def reward_unit(self) -> float:
        # Equal returns, as in a one-step task with a constant reward, have no deviation to divide by.
        if self.factor:
            return 1 / self.factor
        return max(float(self.returns.deviation), 0.1 * abs(float(self.returns.mean)))

    def shape_reward(self, reward: Array) -> Array:
        if self.factor is not None:
            return reward * self.factor
        shaped: Array = (reward / self.reward_unit).clip(-self.limit, self.limit)
        return shaped


@register("connector", "clip_reward")
class ClipReward(Connector):
    """Clips rewards to the range from -`limit` to `limit`."""

    def __init__(self, spaces: Spaces, limit: Positive = 1.0) -> None:
        super().__init__(spaces)
        self.limit = limit

    def shape_reward(self, reward: Array) -> Array:
        clipped: Array = reward.clip(-self.limit, self.limit)
        return clipped
