"""The adapter for goal envs whose rewards read `info`. It adds each step's info to the rows, for hindsight replay."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import gymnasium as gym

from reinforge.envs.adapter import Adapter, StepResult
from reinforge.envs.gym.single import Env, SingleEnvs, check_step
from reinforge.envs.unroll import UnrollingAdapter
from reinforge.spaces.leaves import Array
from reinforge.spaces.ragged import ragged
from reinforge.spaces.step_infos import INFO, info_cell, reads_info

KeepsInfos = Literal["never", "if_read", "always"]
"""`if_read` asks the env's own functions. `always` is for a reward function that only the learner has."""


def needs_infos(env: Env, keeps: KeepsInfos) -> bool:
    space = env.observation_space
    if keeps == "never" or not isinstance(space, gym.spaces.Dict) or "achieved_goal" not in space.spaces:
        return False
    names = [name for name in ("compute_reward", "compute_terminated") if env.has_wrapper_attr(name)]
    shape = space["achieved_goal"].shape or ()
    return keeps == "always" or any(reads_info(env.get_wrapper_attr(name), shape) for name in names)


def info_columns(env: Adapter) -> tuple[str, ...]:
    """Returns the column of infos if this adapter's rows have it, be they made here or in workers."""
    rows = env.start().ready[0] if isinstance(env, UnrollingAdapter) else None
    return (INFO,) if rows is not None and INFO in rows.columns else ()


class _NotesInfo(gym.Wrapper[Any, Any, Any, Any]):
    cell = info_cell(None)

    def step(self, action: Any) -> Any:
        result = check_step(self.env.step(action))
        self.cell = info_cell(result[4])
        return result


class GoalEnvs(SingleEnvs):
    """Each row has the info of the step that led to it. That of an episode's first row means nothing."""

    def __init__(self, envs: Sequence[Env], seeds: Sequence[int], first_env: int) -> None:
        self._noting = [_NotesInfo(env) for env in envs]
        super().__init__(self._noting, seeds, first_env)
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
        self._ready.setdefault(INFO, self._cells())
        return result
