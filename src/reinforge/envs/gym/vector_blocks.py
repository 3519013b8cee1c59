"""Plays numbered episodes on a vector env, for an evaluation."""

from collections.abc import Sequence

import numpy as np

from reinforge.envs.adapter import Rows, StepResult
from reinforge.envs.gym.autoreset import Vector
from reinforge.envs.gym.vector import VectorEnvs
from reinforge.envs.info_columns import InfoColumns
from reinforge.spaces.leaves import Array


class VectorEnvsInBlocks(VectorEnvs):
    """A vector env adapter whose episodes all start from a seed, and are truncated after `max_steps`.

    Not every vector env can reset one env alone. So only the first episode of each env counts, and then all envs are
    reset together. Gymnasium gives env i the seed plus i, so episode k has the first seed plus k.
    """

    def __init__(self, env: Vector, seed: int, first_env: int, wanted: InfoColumns, max_steps: int | None) -> None:
        super().__init__(env, seed, first_env, wanted)
        self._max_steps = max_steps
        self._played: set[int] = set()

    def step(self, actions: Sequence[Sequence[Array]]) -> StepResult:
        result = super().step(actions)
        waiting = list(self._played)
        episodes = [episode for episode in result.episodes if episode.world not in waiting]
        self._played |= {episode.world for episode in episodes}
        if self._clock != self._max_steps and len(self._played) < self.num_envs:
            return result._replace(episodes=episodes)
        finished = list(result.finished)
        rows = np.flatnonzero(~np.isin(self._first_env + self._ready.slot, list(self._played)))
        if len(rows):
            columns = {name: column[rows] for name, column in self._ready.columns.items()}
            finished.append((0, Rows(self._ready.slot[rows], columns | {"terminated": np.zeros(len(rows), np.bool_)})))
            episodes += self._episodes(self._ready.slot[rows], self._latest_info)
        self._played = set()
        seed = self._seed + self.num_envs
        self._begin(seed, *self._env.reset(seed=seed))
        return self.start()._replace(steps=result.steps, finished=finished, episodes=episodes, lost=waiting)
