"""The position of one env in a `TensorEnv`'s batch."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from reinforge.capture import Noise
from reinforge.capture.named import to_arrays
from reinforge.envs.positions.chance import Chance
from reinforge.envs.positions.position import Position
from reinforge.envs.tensor.env import TensorEnv
from reinforge.spaces.leaves import Arrays, leaves, nest
from reinforge.spaces.values import pick


class _NoiseOfChance(Noise):
    def __init__(self, chance: Chance) -> None:
        super().__init__(0)
        self._generator = chance.generator
        self.was_used = False

    def uniform(self, shape: int | Sequence[int]) -> Tensor:
        self.was_used = True
        # These lie strictly between 0 and 1, also in float32.
        return torch.as_tensor((self._generator.integers(2**23, size=shape) + 0.5) / 2**23).float()

    def normal(self, shape: int | Sequence[int]) -> Tensor:
        self.was_used = True
        return torch.as_tensor(self._generator.standard_normal(shape)).float()


class TensorPosition(Position):
    """One row of a state. The moves of many positions are one call of `transition`."""

    def __init__(self, env: TensorEnv, state: Arrays, observation: Any) -> None:
        self._env = env
        self._state = state
        self._observation = observation

    @classmethod
    @torch.no_grad()
    def each_of(cls, env: TensorEnv, state: dict[str, Tensor]) -> list[Self]:
        """Returns the position in each row of a state."""
        arrays = to_arrays(state)
        space = env.observation_space
        observed = env.observe({name: tensor.clone() for name, tensor in state.items()})
        seen = to_arrays({leaf.name: pick(observed, leaf.path) for leaf in leaves(space, "observation")})
        positions = []
        for row in range(len(next(iter(arrays.values())))):
            own = {name: column[row, ...] for name, column in seen.items()}
            observation = nest(space, "observation", own.__getitem__)
            positions.append(cls(env, {name: column[row] for name, column in arrays.items()}, observation))
        return positions

    @classmethod
    @torch.no_grad()
    def after_each(cls, positions: Sequence[Self], actions: Sequence[Any], chance: Chance) -> list[Self]:
        env = positions[0]._env
        names = positions[0]._state
        state = {name: torch.from_numpy(np.stack([own._state[name] for own in positions])) for name in names}
        noise = _NoiseOfChance(chance)
        state, rewards, terminated = env.transition(state, torch.from_numpy(np.array(actions)), noise)
        following = cls.each_of(env, state)
        for position, reward, ends in zip(following, rewards.tolist(), terminated.tolist(), strict=True):
            position.rewards = [float(reward)]
            position.terminated = bool(ends)
            position.drew = noise.was_used
        return following

    def seen(self) -> tuple[Any, Any]:
        return self._observation, None

    def copy(self, chance: Chance) -> Self:
        return self._twin()

    def move(self, action: Any, chance: Chance) -> None:
        (following,) = self.after_each([self], [action], chance)
        self.__dict__ = vars(following)

    def restart(self, chance: Chance) -> None:
        (first,) = self.each_of(self._env, self._env.initial_state(1, _NoiseOfChance(chance)))
        self.__dict__ = vars(first)
