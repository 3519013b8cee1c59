"""The position of a Gymnasium env."""

from typing import Any

from reinforge.envs.gym.single import check_step, mask_from_method, reset_env
from reinforge.envs.positions.position import EnvPosition
from reinforge.spaces.spec import mask_in
from reinforge.spaces.values import read_flag, read_reward


class SinglePosition(EnvPosition):
    def __init__(self, env: Any, observation: Any, info: Any) -> None:
        super().__init__(env, observation, info)
        self._has_mask_method = env.has_wrapper_attr("action_masks")

    def seen(self) -> tuple[Any, Any]:
        if not self._has_mask_method or mask_in(self._info) is not None:
            return self._observation, self._info
        return self._observation, {"action_mask": mask_from_method(self.env)}

    def _step(self, action: Any) -> None:
        self._observation, reward, terminated, truncated, self._info = check_step(self.env.step(action))
        self.rewards = [read_reward(reward)]
        self.terminated = read_flag(terminated)
        self.truncated = read_flag(truncated)

    def _reset(self) -> None:
        self._observation, self._info = reset_env(self.env, None)
