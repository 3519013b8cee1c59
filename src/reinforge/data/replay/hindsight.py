"""Hindsight experience replay (Andrychowicz et al. 2017): steps are replayed as if a goal they reached was wanted."""

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from numba import njit
from pydantic import BeforeValidator

from reinforge.core.errors import SettingsError
from reinforge.core.parts import Function
from reinforge.core.settings import Fraction, Settings
from reinforge.core.spaces import Array
from reinforge.data.table import Table

logger = logging.getLogger("reinforge")

ACHIEVED, DESIRED = "observation/achieved_goal", "observation/desired_goal"
GoalFunction = Callable[[Array, Array, Any], Any]
# Goals are looked for within this many steps, which bounds the time for episodes that never end.
_HORIZON = 1000


class Her(Settings):
    """Hindsight experience replay, for an env whose observation has `achieved_goal` and `desired_goal`."""

    strategy: Literal["future", "final", "episode"] = "future"
    """Where a new goal comes from: a later step of the episode, its last step, or any of its steps."""
    ratio: Fraction = 0.8
    """The fraction of sampled steps that get a new goal."""
    reward: Function | None = None
    """A function `(achieved_goal, desired_goal, info)` that gives a batch's rewards. Default: the env's
    `compute_reward`.
    """


AnyHer = Annotated[Her | None, BeforeValidator(lambda it: {} if it is True else None if it is False else it)]


@njit(cache=True)
def _reachable(link: Array, row: int, most: int) -> tuple[int, int]:
    """Follows a link at most this often, and returns the row reached and the number of steps taken."""
    taken = 0
    while taken < most and link[row] >= 0:
        row, taken = link[row], taken + 1
    return row, taken


@njit(cache=True)
def goal_rows(successor: Array, predecessor: Array, starts: Array, fractions: Array, look_back: bool) -> Array:
    """Returns for each start a row that an action of its episode led to. A fraction of 1 gives the last such row."""
    rows = np.empty(len(starts), np.int64)
    for index in range(len(starts)):
        first, earlier = _reachable(predecessor, starts[index], _HORIZON * look_back)
        count = _reachable(successor, first, earlier + _HORIZON)[1]
        rows[index] = _reachable(successor, first, min(int(fractions[index] * count) + 1, count))[0]
    return rows


class Relabelled(NamedTuple):
    """Sampled sequences with their new goals."""

    rows: Array
    """The rows, as [time, batch]. After a termination, the last row repeats."""
    reward: Array
    """The reward that follows each row but the last."""
    terminated: Array
    goal: Array
    """Each sequence's goal, as [batch, ...]."""


def _call(function: GoalFunction, achieved: Array, desired: Array) -> Array:
    """Calls a goal function on a batch, or on each goal if it takes no batch. It gets empty infos: none are stored."""
    name, count, result = getattr(function, "__name__", "reward"), len(achieved), np.zeros(0)
    with suppress(Exception):
        result = np.asarray(function(achieved, desired, np.full(count, {})), np.float64)
    try:
        if result.size != count:
            result = np.array([function(*pair, {}) for pair in zip(achieved, desired, strict=True)], np.float64)
    except Exception as error:
        raise SettingsError(
            f"algorithm.her: {name} failed on goals of the shape {achieved.shape[1:]} with an empty info: "
            f"{type(error).__name__}: {error}"
        ) from error
    if result.size != count:
        raise SettingsError(f"algorithm.her: {name} should give one number for each of {count} goals: {result!r:.60}")
    if not np.isfinite(result).all():
        raise SettingsError(f"algorithm.her: {name} gave a number that is not finite")
    return result.ravel()


class Hindsight:
    """Gives sampled sequences new goals, and recomputes the parts of reward and termination that depend on the goal."""

    def __init__(
        self, settings: Her, reward: GoalFunction, terminated: GoalFunction | None, random: np.random.Generator
    ) -> None:
        self._settings, self._reward, self._terminated, self._random = settings, reward, terminated, random
        # These are the highest goal reward after which an episode went on, and the lowest above that which ended one.
        self._went_on, self._ended = -np.inf, np.inf
        self._has_warned = False

    def observe(self, rollout: Table) -> None:
        """Learns from real steps whether reaching a goal ends an episode, for an env that does not say so."""
        if not len(rows := rollout["next"][rollout.trainable]):
            return
        reward = _call(self._reward, rollout[ACHIEVED][rows], rollout[DESIRED][rows])
        terminated = rollout["terminated"][rows]
        self._went_on = float(reward[~terminated].max(initial=self._went_on))
        endings = np.append(reward[terminated], self._ended)
        self._ended = float(endings[endings > self._went_on].min(initial=np.inf))
        # An end may bring a reward of its own, such as the penalty for a crash.
        differs = ~np.isclose(reward, rollout["reward"][rows], 1e-3, 1e-4) & ~terminated
        if self._settings.reward is None and differs.any() and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "The env's reward differs from its compute_reward. HER keeps the difference as a part that does not "
                "depend on the goal. If it does, as after a wrapper that scales rewards, set algorithm.her.reward."
            )

    def best_returns(self, rollout: Table, rows: Array, gamma: float) -> Array:
        """Returns the discounted return up to each of these rows, had every step been at its goal."""
        if not len(rows):
            return np.zeros(0)
        steps = rollout["step"][rows]
        weight = steps if gamma == 1 else (1 - gamma**steps) / (1 - gamma)
        returns: Array = weight * _call(self._reward, rollout[ACHIEVED][rows], rollout[ACHIEVED][rows])
        return returns

    def _ends(self, achieved: Array, goal: Array, reward: Array) -> Array:
        return reward >= self._ended if self._terminated is None else _call(self._terminated, achieved, goal) != 0

    def __call__(self, table: Table, rows: Array) -> Relabelled:
        """Takes sequences of rows [time, batch] from a replay buffer."""
        strategy, count = self._settings.strategy, rows.shape[1]
        is_new = self._random.random(count) < self._settings.ratio
        fractions = np.maximum(self._random.random(count), strategy == "final")
        sources = goal_rows(table["next"], table["previous"], rows[0, is_new], fractions[is_new], strategy == "episode")
        goal = table.gather([DESIRED], rows[0])[DESIRED]
        reward, terminated = table["reward"][rows], table["terminated"][rows]
        goal[is_new] = table.gather([ACHIEVED], sources)[ACHIEVED]

        changed = np.zeros(rows.shape, np.bool_)
        changed[1:] = (rows[1:] != rows[:-1]) & is_new
        if changed.any():
            achieved, wanted = table.gather([ACHIEVED, DESIRED], rows[changed]).values()
            new = goal[np.nonzero(changed)[1]]
            before, after = _call(self._reward, achieved, wanted), _call(self._reward, achieved, new)
            reward[changed] = after if self._settings.reward else reward[changed] - before + after
            for_other_cause = terminated[changed] & ~self._ends(achieved, wanted, before)
            terminated[changed] = for_other_cause | self._ends(achieved, new, after)

        # Each sequence stops at its last row, or at its first termination.
        going_on = np.logical_and.accumulate((rows[1:] != rows[:-1]) & ~terminated[:-1])
        time = np.minimum(np.arange(len(rows))[:, None], going_on.sum(0))
        rows, terminated = (np.take_along_axis(it, time, 0) for it in (rows, terminated))
        return Relabelled(rows, reward[1:], terminated, goal)

    def state_dict(self) -> dict[str, Any]:
        return {"thresholds": np.array([self._went_on, self._ended])}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._went_on, self._ended = state["thresholds"].tolist()


def with_goals_swapped(table: Table) -> Table:
    return Table(table.columns | {ACHIEVED: table[DESIRED], DESIRED: table[ACHIEVED]})
