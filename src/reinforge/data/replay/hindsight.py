"""Hindsight experience replay (Andrychowicz et al. 2017): steps are replayed as if a goal they reached was wanted."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import BeforeValidator

from reinforge.capture.loops import compiled
from reinforge.core.errors import SettingsError
from reinforge.core.parts import Function
from reinforge.core.settings import Fraction, Settings, from_switch
from reinforge.data.table import Table
from reinforge.spaces.leaves import Array
from reinforge.spaces.step_infos import INFO, infos_in

ACHIEVED = "observation/achieved_goal"
DESIRED = "observation/desired_goal"
GoalFunction = Callable[[Array, Array, Any], Any]
# Goals are looked for within this many steps, which bounds the time for episodes that never end.
_HORIZON = 1000
# Rounding can put a step on the other side of a sparse reward's threshold, so a few differences prove nothing.
_FEWEST_DIFFERENCES = 5
_SHARE_OF_DIFFERENCES = 0.25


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


AnyHer = Annotated[Her | None, BeforeValidator(from_switch)]


@compiled
def _walk(link: Array, rows: Array, steps: Array) -> None:
    """Moves each row along a link by at most its `steps`, and replaces those by the number taken."""
    for index in range(len(rows)):
        taken = 0
        while taken < steps[index] and link[rows[index]] >= 0:
            rows[index] = link[rows[index]]
            taken += 1
        steps[index] = taken


def goal_rows(successor: Array, predecessor: Array, starts: Array, fractions: Array, look_back: bool) -> Array:
    """Returns for each start a row that an action of its episode led to. A fraction of 1 gives the last such row."""
    rows = starts.copy()
    earlier = np.full(len(rows), _HORIZON if look_back else 0)
    _walk(predecessor, rows, earlier)
    count = earlier + _HORIZON
    _walk(successor, rows.copy(), count)
    _walk(successor, rows, np.minimum((fractions * count).astype(np.int64) + 1, count))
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


def _call(function: GoalFunction, achieved: Array, desired: Array, infos: Array) -> Array:
    """Calls a goal function on a batch, or on each goal if it takes no batch."""
    name = getattr(function, "__name__", "reward")
    count = len(achieved)
    result = np.zeros(0)
    with suppress(Exception):
        result = np.asarray(function(achieved, desired, infos), np.float64)
    try:
        if result.size != count:
            result = np.array([function(*step) for step in zip(achieved, desired, infos, strict=True)], np.float64)
    except Exception as error:
        raise SettingsError(
            f"algorithm.her: {name} failed on goals of the shape {achieved.shape[1:]} with the info {infos[0]!r:.80}: "
            f"{type(error).__name__}: {error}"
        ) from error
    if result.size != count:
        raise SettingsError(f"algorithm.her: {name} should give one number for each of {count} goals: {result!r:.60}")
    if not np.isfinite(result).all():
        raise SettingsError(f"algorithm.her: {name} gave a number that is not finite")
    return result.ravel()


class Hindsight:
    """Gives sampled sequences new goals, and recomputes the parts of reward and termination that depend on the goal.

    `wrappers` are the functions by which the env's wrappers change a reward, innermost first.
    """

    def __init__(
        self,
        settings: Her,
        reward: GoalFunction,
        terminated: GoalFunction | None,
        random: np.random.Generator,
        reads_infos: bool = False,
        wrappers: Sequence[Callable[[float], Any]] = (),
    ) -> None:
        self._settings = settings
        self._reward = reward
        self._terminated = terminated
        self._random = random
        self.reads_infos = reads_infos
        self._wrappers = wrappers
        # These are the highest goal reward after which an episode went on, and the lowest above that which ended one.
        self._went_on = -np.inf
        self._ended = np.inf
        self._compares_rewards = settings.reward is None
        # These count the steps at the goal and those away from it, and how many of each had another reward.
        self._compared = np.zeros(2)
        self._differed = np.zeros(2)

    def _infos(self, table: Table, rows: Array) -> Array:
        if not self.reads_infos:
            return np.full(len(rows), {})
        if INFO not in table.columns:
            raise SettingsError(
                "algorithm.her: the reward function reads `info`, which is kept only for plain Gymnasium envs. Give "
                "one env, and set num_envs and workers."
            )
        return infos_in(table[INFO][rows])

    def _wrapped(self, rewards: Array) -> Array:
        if not self._wrappers:
            return rewards
        values, places = np.unique(rewards, return_inverse=True)
        for wrapper in self._wrappers:
            values = np.array([float(wrapper(value)) for value in values.tolist()])
        return values[places]

    def observe(self, rollout: Table) -> None:
        """Learns from real steps whether reaching a goal ends an episode, for an env that does not say so."""
        rows = rollout["next"][rollout.trainable]
        if not len(rows):
            return
        achieved = rollout[ACHIEVED][rows]
        infos = self._infos(rollout, rows)
        reward = _call(self._reward, achieved, rollout[DESIRED][rows], infos)
        terminated = rollout["terminated"][rows]
        self._went_on = float(reward[~terminated].max(initial=self._went_on))
        endings = np.append(reward[terminated], self._ended)
        self._ended = float(endings[endings > self._went_on].min(initial=np.inf))
        if self._compares_rewards:
            at_goal = reward >= _call(self._reward, achieved, achieved, infos)
            self._refuse_other_rewards(rollout["reward"][rows], self._wrapped(reward), at_goal, terminated)

    def _refuse_other_rewards(self, given: Array, computed: Array, at_goal: Array, terminated: Array) -> None:
        """Raises if the env often pays another reward than its `compute_reward` gives.

        A rare difference, such as the penalty for a crash, is kept as a part that does not depend on the goal.
        """
        differs = np.abs(given - computed) > 1e-3 * np.abs(computed) + 1e-4 * np.abs(given).max()
        # If every episode ends at its first step, an end is no crash.
        may_be_crash = terminated & (self._went_on > -np.inf)
        kinds = np.stack([at_goal, ~at_goal & ~may_be_crash])
        self._compared += kinds.sum(1)
        self._differed += (kinds & differs).sum(1)
        is_usual = self._differed >= np.maximum(_SHARE_OF_DIFFERENCES * self._compared, _FEWEST_DIFFERENCES)
        rows = np.flatnonzero(kinds[is_usual].any(0) & differs)
        if len(rows):
            row = rows[0]
            raise SettingsError(
                f"algorithm.her: the env paid {given[row]:g} where its compute_reward gives {computed[row]:g}, so the "
                "reward for another goal is unknown. Compute the whole reward in compute_reward, which may read "
                "`info`, or give a function for it as algorithm.her.reward."
            )

    def best_returns(self, rollout: Table, rows: Array, gamma: float) -> Array:
        """Returns the discounted return up to each of these rows, had every step been at its goal."""
        if not len(rows):
            return np.zeros(0)
        steps = rollout["step"][rows]
        if gamma == 1:
            weight = steps
        else:
            weight = (1 - gamma**steps) / (1 - gamma)
        achieved = rollout[ACHIEVED][rows]
        returns: Array = weight * self._wrapped(_call(self._reward, achieved, achieved, self._infos(rollout, rows)))
        return returns

    def _ends(self, achieved: Array, goal: Array, infos: Array, reward: Array) -> Array:
        if self._terminated is None:
            return reward >= self._ended
        ends: Array = _call(self._terminated, achieved, goal, infos) != 0
        return ends

    def __call__(self, table: Table, rows: Array) -> Relabelled:
        """Gives new goals to sequences of a replay buffer's rows [time, batch]."""
        strategy = self._settings.strategy
        count = int(rows.shape[1])
        is_new = self._random.random(count) < self._settings.ratio
        fractions = self._random.random(count)
        if strategy == "final":
            fractions[:] = 1
        sources = goal_rows(table["next"], table["previous"], rows[0, is_new], fractions[is_new], strategy == "episode")
        goal = table.gather([DESIRED], rows[0])[DESIRED]
        reward = table["reward"][rows]
        terminated = table["terminated"][rows]
        goal[is_new] = table.gather([ACHIEVED], sources)[ACHIEVED]

        changed = np.zeros(rows.shape, np.bool_)
        changed[1:] = (rows[1:] != rows[:-1]) & is_new
        if changed.any():
            achieved, wanted = table.gather([ACHIEVED, DESIRED], rows[changed]).values()
            new = goal[np.nonzero(changed)[1]]
            infos = self._infos(table, rows[changed])
            before = _call(self._reward, achieved, wanted, infos)
            after = _call(self._reward, achieved, new, infos)
            if self._settings.reward:
                reward[changed] = after
            else:
                reward[changed] = reward[changed] - self._wrapped(before) + self._wrapped(after)
            for_other_cause = terminated[changed] & ~self._ends(achieved, wanted, infos, before)
            terminated[changed] = for_other_cause | self._ends(achieved, new, infos, after)

        # Each sequence stops at its last row, or at its first termination.
        going_on = np.logical_and.accumulate((rows[1:] != rows[:-1]) & ~terminated[:-1])
        time = np.minimum(np.arange(len(rows))[:, None], going_on.sum(0))
        rows = np.take_along_axis(rows, time, 0)
        terminated = np.take_along_axis(terminated, time, 0)
        return Relabelled(rows, reward[1:], terminated, goal)

    def state_dict(self) -> dict[str, Any]:
        return {"thresholds": np.array([self._went_on, self._ended]), "compares_rewards": self._compares_rewards}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._went_on, self._ended = state["thresholds"].tolist()
        # A run that was stored without this entry has kept any difference as a part of the reward, and goes on so.
        self._compares_rewards &= state["compares_rewards"]


def with_goals_swapped(table: Table) -> Table:
    """Returns the table with its achieved and desired goals exchanged."""
    return Table(table.columns | {ACHIEVED: table[DESIRED], DESIRED: table[ACHIEVED]})
