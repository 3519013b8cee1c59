"""A time limit for evaluating on a vector env."""

from collections.abc import Sequence

import numpy as np

from reinforge.core.seeding import derive_seed
from reinforge.core.spaces import Array
from reinforge.envs.adapter import Rows, StepResult
from reinforge.envs.vector import Vector, VectorEnvs


class LimitedVectorEnvs(VectorEnvs):
    """A vector env adapter that truncates episodes after `max_steps`.

    Not every vector env can reset one env alone. So only the first episode of each env counts, and then all envs are
    reset together.
    """

    def __init__(self, env: Vector, seed: int, first_env: int, max_steps: int) -> None:
        super().__init__(env, seed, first_env)
        self._max_steps = max_steps
        self._played: set[int] = set()

    def step(self, actions: Sequence[Sequence[Array]]) -> StepResult:
        result, waiting = super().step(actions), list(self._played)
        episodes = [it for it in result.episodes if it.world not in waiting]
        self._played |= {it.world for it in episodes}
        if self._clock < self._max_steps and len(self._played) < self.num_envs:
            return result._replace(episodes=episodes)
        finished = list(result.finished)
        if len(rows := np.flatnonzero(~np.isin(self._first_env + self._ready.slot, list(self._played)))):
            columns = {name: column[rows] for name, column in self._ready.columns.items()}
            finished.append((0, Rows(self._ready.slot[rows], columns | {"terminated": np.zeros(len(rows), np.bool_)})))
            episodes += self._episodes(self._ready.slot[rows], self._info)
        self._played, seed = set(), derive_seed(self._seed, "again")
        self._begin(seed, *self._env.reset(seed=seed))
        return self.start()._replace(steps=result.steps, finished=finished, episodes=episodes, lost=waiting)
