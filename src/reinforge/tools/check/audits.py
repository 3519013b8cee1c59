"""Finds out when a vector env resets, which cannot be seen in the rows that an adapter makes from it."""

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space, iterate

from reinforge.envs.gym.autoreset import declared_mode, final_observations
from reinforge.envs.gym.envpool import is_pool

_WHEN = {
    AutoresetMode.NEXT_STEP: "in the step after an episode ends",
    AutoresetMode.SAME_STEP: "in the same step in which an episode ends",
    AutoresetMode.DISABLED: "only when it is told to",
}


class _ResetAudit(VectorWrapper):
    """Finds a vector env's autoreset mode, from what happens around the ends of its episodes."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._declared = declared_mode(env)
        self._clock = 0
        self._has_final = False
        self._ends: list[list[int]] = [[] for _ in range(env.num_envs)]
        self._firsts: set[str] = set()
        self._ended = np.zeros(env.num_envs, np.bool_)
        # At each episode's end, record whether the observation is one that a reset gave. One step later, record the
        # same again, with the reward and the done flag.
        self._at_end: list[bool] = []
        self._after_end: list[tuple[bool, float, bool]] = []

    def _fingerprints(self, observation: Any) -> list[str]:
        batched = batch_space(self.single_observation_space, self.num_envs)
        return [repr(single) for single in iterate(batched, observation)]

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        if options is None:
            result = self.env.reset(seed=seed)
        else:
            result = self.env.reset(seed=seed, options=options)
        self._firsts |= set(self._fingerprints(result[0]))
        return result

    def step(self, actions: Any) -> Any:
        observation, reward, terminated, truncated, info = result = self.env.step(actions)
        done = np.logical_or(np.ravel(terminated), np.ravel(truncated))
        self._clock += 1
        if done.any() or self._ended.any():
            is_first = [fingerprint in self._firsts for fingerprint in self._fingerprints(observation)]
            rewards = np.ravel(reward)
            self._after_end += [(is_first[at], rewards[at], done[at]) for at in np.flatnonzero(self._ended)]
            self._at_end += [is_first[at] for at in np.flatnonzero(done)]
            self._has_final |= final_observations(info) is not None
            if self._declared is None and not self._has_final:
                # The adapter would refuse this env, but it must go on until its mode shows.
                self.autoreset_mode = AutoresetMode.NEXT_STEP
            for at in np.flatnonzero(done):
                self._ends[at].append(self._clock)
        self._ended = done
        return result

    def _found(self) -> AutoresetMode | None:
        if self._has_final:
            return AutoresetMode.SAME_STEP
        if not self._after_end:
            return None
        first_later, rewards, done_again = map(np.array, zip(*self._after_end, strict=True))
        if done_again.all() and any(ends[0] > 1 for ends in self._ends if ends):
            return AutoresetMode.DISABLED
        # If all episodes have the same length, a reset that takes a step puts their ends one step further apart.
        gaps = {int(gap) - ends[0] for ends in self._ends for gap in np.diff(ends)}
        if gaps in ({0}, {1}) and sum(map(len, self._ends)) > 2 * len(self._ends):
            if gaps == {1}:
                return AutoresetMode.NEXT_STEP
            return AutoresetMode.SAME_STEP
        # In next-step mode, the step after an end gives a first observation, no reward and no done flag.
        if rewards.any() or done_again.any() or np.mean(self._at_end) > first_later.mean() + 0.5:
            return AutoresetMode.SAME_STEP
        return AutoresetMode.NEXT_STEP

    def finding(self) -> str | None:
        # In this mode the adapter resets the env itself, which leaves nothing to observe.
        if self._declared is AutoresetMode.DISABLED:
            return None
        found = self._found()
        if found is None:
            return None
        shows_its_mode = self._declared is None and (self._has_final or is_pool(self.unwrapped))
        if found is self._declared or shows_its_mode:
            return None
        declared = self._declared.name if self._declared else "no mode"
        return (
            f"The vector env resets {_WHEN[found]}, but it declares {declared}. "
            f"Set metadata['autoreset_mode'] to AutoresetMode.{found.name}."
        )


class Auditor:
    """An observer for an `EnvSource` that audits a vector env."""

    def __init__(self) -> None:
        self._audit: _ResetAudit | None = None

    def __call__(self, env: Any) -> Any:
        if isinstance(env, VectorEnv):
            self._audit = _ResetAudit(env)
            return self._audit
        return env

    @property
    def finding(self) -> str | None:
        """What is wrong with the autoreset mode that the env declares, if anything."""
        return self._audit.finding() if self._audit else None
