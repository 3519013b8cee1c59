"""The adapter for goal envs whose rewards read `info`. It adds each step's info to the rows, for hindsight replay."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import gymnasium as gym

from reinforge.envs.adapter import StepResult
from reinforge.envs.gym.single import Env, SingleEnvs, check_step
from reinforge.spaces.leaves import Array
from reinforge.spaces.ragged import ragged
from reinforge.spaces.step_infos import INFO, info_cell, reads_info


def needs_infos(env: Env, keeps: str) -> bool:
    """Returns whether the rows of this env must hold its infos, given the option `keeps_infos`."""
    space = env.observation_space
    if keeps == "never" or not isinstance(space, gym.spaces.Dict) or "achieved_goal" not in space.spaces:
        return False
    names = [name for name in ("compute_reward", "compute_terminated") if env.has_wrapper_attr(name)]
    shape = space["achieved_goal"].shape or ()
    return keeps == "always" or any(reads_info(env.get_wrapper_attr(name), shape) for name in names)


class _NotesInfo(gym.Wrapper[Any, Any, Any, Any]):
    cell = info_cell(None)

    def step(self, action: Any) -> Any:
        result = check_step(self.env.step(action))
        self.cell = info_cell(result[4])
        return result


class GoalEnvs(SingleEnvs):
    """Adds to each row the info of the step that led to it. That of an episode's first row means nothing."""

    def __init__(self, envs: Sequence[Env], seeds: Sequence[int], first_env: int) -> None:
        self._noting = [_NotesInfo(env) for env in envs]
        super().__init__(self._noting, seeds, first_env)
        self.info = replace(self.info, hindsight_columns=(INFO,))
        self._ready[INFO] = self._cells()

    def _cells(self) -> Array:
        return ragged(env.cell for env in self._noting)

    def step(self, actions: Sequence[Sequence[Array]]) -> StepResult:
        result = super().step(actions)
        self._ready[INFO] = self._cells()
        for _, rows in result.finished:
            rows.columns[INFO] = self._ready[INFO][rows.slot]
        return result

    def load_state_dict(self, state: Mapping[str, Any]) -> StepResult:
        result = super().load_state_dict(state)
        # A fork may have turned hindsight on.
        self._ready.setdefault(INFO, self._cells())
        return result
