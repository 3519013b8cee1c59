"""The adapter for Gymnasium envs whose infos are needed in the rows: by hindsight replay, constraints or players."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np

from reinforge.envs.adapter import StepResult
from reinforge.envs.gym.single import Env, SingleEnvs, check_step, reset_env
from reinforge.envs.info_columns import InfoColumns, storable_columns
from reinforge.envs.positions.single import SinglePosition
from reinforge.envs.seeded import SeededWhole
from reinforge.envs.unroll import Endings
from reinforge.spaces.leaves import Array, Arrays
from reinforge.spaces.ragged import ragged
from reinforge.spaces.search_columns import POSITION
from reinforge.spaces.step_infos import GIVEN, INFO, info_cell, reads_info


def needs_infos(env: Env, keeps: str) -> bool:
    """Returns whether the rows of this env must hold its infos for hindsight replay, given the option `keeps_infos`."""
    space = env.observation_space
    if keeps == "never" or not isinstance(space, gym.spaces.Dict) or "achieved_goal" not in space.spaces:
        return False
    names = [name for name in ("compute_reward", "compute_terminated") if env.has_wrapper_attr(name)]
    shape = space["achieved_goal"].shape or ()
    return keeps == "always" or any(reads_info(env.get_wrapper_attr(name), shape) for name in names)


class _NotesInfo(gym.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: Env, wanted: InfoColumns) -> None:
        super().__init__(env)
        self._wanted = wanted
        self.of_step: Any = None
        self.latest: Any = None
        """The info of the last step or reset."""
        self._observation: Any = None

    def position(self) -> SinglePosition:
        # The wrapper that seeds an evaluation's episode holds that episode's random numbers.
        env = self.env.env if isinstance(self.env, SeededWhole) else self.env
        return SinglePosition(env, self._observation, self.latest)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._observation, self.latest = reset_env(self.env, seed)
        return self._observation, self.latest

    def step(self, action: Any) -> Any:
        result = check_step(self.env.step(action))
        self._wanted.check(result[4])
        self._observation = result[0]
        self.latest = result[4]
        # The reset that may follow can reuse the dict.
        self.of_step = copy.copy(result[4])
        return result


class EnvsWithInfos(SingleEnvs):
    """Adds the `InfoColumns` to each row.

    With `for_hindsight`, it also adds the info of the step that led to the row. That of a first row means nothing.
    """

    def __init__(
        self,
        envs: Sequence[Env],
        seeds: Sequence[int],
        first_env: int,
        stride: int,
        wanted: InfoColumns,
        for_hindsight: bool,
    ) -> None:
        self._noting = [_NotesInfo(env, wanted) for env in envs]
        self._wanted = wanted
        super().__init__(self._noting, seeds, first_env, stride)
        if for_hindsight:
            self.info = replace(self.info, hindsight_columns=(INFO,))
        self._ready |= self._present_columns() | self._cells()

    def _present_columns(self) -> Arrays:
        columns = self._wanted.spent(ledger.totals for ledger in self._ledgers)
        if self._wanted.for_search:
            columns[POSITION] = np.fromiter((env.position() for env in self._noting), object)
        return columns | self._wanted.given(env.latest for env in self._noting)

    def _cells(self) -> Arrays:
        return {name: ragged(info_cell(env.of_step) for env in self._noting) for name in self.info.hindsight_columns}

    def advance(self, actions: Sequence[Array], columns: Arrays) -> Endings | None:
        endings = super().advance(actions, columns)
        for name, column in (self._present_columns() | self._cells()).items():
            columns[name][...] = column
        if endings:
            ended, final = endings.rows
            final.pop(GIVEN, None)
            final.pop(POSITION, None)
            final |= self._wanted.spent(episode.totals for episode in endings.episodes)
            for name in self.info.hindsight_columns:
                final[name] = columns[name][ended]
        return endings

    def _reset_all(self, clock: int) -> StepResult:
        super()._reset_all(clock)
        self._ready |= self._present_columns()
        return self.start()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"ready": storable_columns(self._ready)}

    def load_state_dict(self, state: Mapping[str, Any]) -> StepResult:
        result = super().load_state_dict(state)
        self._ready |= self._present_columns()
        # A fork may have turned hindsight on.
        for name, cells in self._cells().items():
            self._ready.setdefault(name, cells)
        return result
