"""The adapter for a list of ordinary Gymnasium envs."""

from collections import deque
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any

import gymnasium as gym
import numpy as np

from reinforge.core.errors import ReinforgeError
from reinforge.core.seeding import derive_seed
from reinforge.envs import lasting
from reinforge.envs.adapter import (
    OLD_API,
    ONLY_AGENT,
    REPLAY_LIMIT,
    Episode,
    NewAgent,
    Rows,
    StepResult,
    another_copy,
    concatenate,
    env_error,
    report_restarts,
    same_rows,
    set_attributes,
)
from reinforge.envs.fixed_spaces import FixedActionSpace
from reinforge.envs.infos import Numbers, add_info, final_numbers
from reinforge.envs.randomness import OwnGenerators
from reinforge.envs.unroll import Replayable, Unroll, UnrollingAdapter, Wiring, unroll
from reinforge.spaces import ActionWriter, AgentSpec, ObservationReader, SpaceViolation
from reinforge.spaces.leaves import Array, Arrays
from reinforge.spaces.spec import mask_in
from reinforge.spaces.values import read_flag, read_reward

Env = gym.Env[Any, Any]


def reset_env(env: Env, seed: int | None) -> tuple[Any, Any]:
    result = env.reset(seed=seed)
    if type(result) is tuple and len(result) == 2 and type(result[1]) is dict:
        return result
    if not isinstance(result, tuple | list) or len(result) != 2 or not isinstance(result[1], Mapping | None):
        raise SpaceViolation(
            f"reset should return (observation, info), with info a dict, but gave {result!r:.60}. {OLD_API}"
        )
    return result[0], result[1]


def check_step(result: Any) -> Any:
    """Returns the result of `env.step` after checking that it has five values."""
    if not isinstance(result, tuple | list) or len(result) != 5:
        if isinstance(result, tuple | list) and len(result) == 4:
            raise SpaceViolation(f"step returned four values. {OLD_API}")
        raise SpaceViolation(
            f"step should return (observation, reward, terminated, truncated, info), not {result!r:.60}"
        )
    return result


def _bit_generator(env: Env) -> Any:
    """Returns the bit generator behind the env's `np_random`, which is a Generator or, in older envs, a RandomState.

    Any other object gives None, and the env's episodes then cannot be restored.
    """
    return getattr(env.np_random, "_bit_generator", None)


class SingleEnvs(UnrollingAdapter):
    """An adapter for a list of single-agent envs.

    An agent's slot is its env's position in the list. The env indices that are reported start at `first_env`. With a
    `stride`, every episode has a seed, which is that much higher than the one before.
    """

    def __init__(self, envs: Sequence[Env], seeds: Sequence[int], first_env: int, stride: int = 0) -> None:
        self._envs, self._first_env = list(envs), first_env
        self._stride = stride
        self.num_envs = len(envs)
        self._slots = np.arange(self.num_envs)
        self._clock = 0
        self._began = [0] * self.num_envs
        self._returns = [0.0] * self.num_envs
        self._totals: list[Numbers] = [{} for _ in envs]
        # An episode is restored from the env's seed, the state of its generator before the reset, and the actions
        # since. The generator state is None if the episode began with the seeded reset.
        self._seeds = list(seeds)
        self._generators: list[Mapping[str, Any] | None] = [None] * self.num_envs
        self._own_states = [OwnGenerators(env).states() for env in envs]
        self._history: deque[Sequence[Array]] = deque(maxlen=REPLAY_LIMIT)

        env_index = 0
        try:
            observation, info = reset_env(envs[0], seeds[0])
            self._prepare(mask_in(info))
            columns = self._reader.allocate(self.num_envs)
            for env_index, env in enumerate(envs):
                if env_index:
                    observation, info = reset_env(env, seeds[env_index])
                    self._action_space.check(env.action_space)
                self._write(columns, env_index, observation, info)
            self._reader.check(columns)
        except SpaceViolation as error:
            raise self._error(error, env_index if error.row is None else error.row) from None
        except ReinforgeError:
            raise
        except Exception as error:
            raise (
                another_copy(self._error(error, env_index)) if env_index else self._error(error, env_index)
            ) from error
        self._ready = columns | {"reward": np.zeros(self.num_envs)}
        self._own = [OwnGenerators(env) for env in envs]
        self._lasting = lasting.LastingState(envs)

    def _prepare(self, in_info: Any) -> None:
        env, has_method = self._envs[0], self._envs[0].has_wrapper_attr("action_masks")
        spec = AgentSpec.discover(
            env.observation_space,
            env.action_space,
            in_info=in_info is not None,
            has_method=has_method,
            first_mask=self._mask_of(0) if has_method and in_info is None else in_info,
        )
        self._reader, self._writer = ObservationReader(spec), ActionWriter(spec)
        self.readers, self.agents = [self._reader], {ONLY_AGENT: 0}
        self._has_mask_method = spec.mask == "method"
        self._write = self._write_with_method if self._has_mask_method else self._reader.write
        self._action_space = FixedActionSpace(env.action_space)

    def _mask_of(self, env_index: int) -> Any:
        method = self._envs[env_index].get_wrapper_attr("action_masks")
        return method() if callable(method) else method

    def _write_with_method(self, columns: Arrays, row: int, observation: Any, info: Any) -> None:
        self._reader.write(columns, row, observation, {"action_mask": self._mask_of(row)})

    def _write_final(self, columns: Arrays, row: int, observation: Any, info: Any, terminated: bool) -> None:
        self._action_space.check(self._envs[row].action_space)
        if self._has_mask_method and observation is not None:
            try:
                info = {"action_mask": self._mask_of(row)}
            except IndexError:
                # A terminated env may stand one past the end of its data.
                if not terminated:
                    raise
        if not self._reader.write_final(columns, row, observation, info, terminated):
            self._reader.repeat(columns, row, self._ready, row)

    def start(self) -> StepResult:
        joined = [NewAgent(env_index, self._first_env + env_index, ONLY_AGENT, 0) for env_index in range(self.num_envs)]
        return StepResult([Rows(self._slots, self._ready)], joined=joined)

    def step(self, actions: Sequence[Sequence[Array]]) -> StepResult:
        self._history.append(actions[0])
        self._clock += 1
        columns, write, returns = self._reader.allocate(self.num_envs), self._write, self._returns
        rewards, ended = [], []
        env_index = 0
        try:
            for env_index, action in enumerate(self._writer.split(actions[0])):
                result = self._envs[env_index].step(action)
                try:
                    observation, reward, terminated, truncated, info = result
                except (TypeError, ValueError):
                    check_step(result)
                    raise
                reward = read_reward(reward)
                rewards.append(reward)
                returns[env_index] += reward
                if info:
                    add_info(self._totals[env_index], info)
                if terminated is not False or truncated is not False:
                    terminated, truncated = read_flag(terminated), read_flag(truncated)
                if not terminated and not truncated:
                    write(columns, env_index, observation, info)
                    continue
                ended.append((env_index, terminated, final_numbers(info) if info else {}))
                self._write_final(columns, env_index, observation, info, terminated)
        except Exception as error:
            raise self._error(error, env_index) from error
        columns["reward"] = np.array(rewards)
        changes = self._end_episodes(columns, ended) if ended else ()
        self._check(columns, self._slots)
        self._ready = columns
        return StepResult([Rows(self._slots, columns)], self.num_envs, *changes)

    def unroll(
        self, tape: Replayable, wiring: Wiring, state: Arrays, steps: int, own: slice = slice(None)
    ) -> tuple[Unroll, StepResult]:
        return unroll(self, self._ready, tape, wiring, state, steps, own)

    def _end_episodes(
        self, columns: Arrays, ended: list[tuple[int, bool, dict[str, float]]]
    ) -> tuple[list[tuple[int, Rows]], list[Episode], list[NewAgent]]:
        """Moves the final rows out of `columns`, and puts the first rows of new episodes in their place."""
        env_indices = np.array([env_index for env_index, _, _ in ended])
        final = {name: column.take(env_indices, axis=0) for name, column in columns.items()}
        final["terminated"] = np.array([terminated for _, terminated, _ in ended])
        self._check(final, env_indices, final=True)
        episodes, joined = [], []
        for env_index, _, finals in ended:
            length = self._clock - self._began[env_index]
            returns = {ONLY_AGENT: self._returns[env_index]}
            totals = self._totals[env_index]
            episodes.append(Episode(self._first_env + env_index, length, returns, finals=finals, totals=totals))
            if self._stride:
                self._seeds[env_index] += self._stride
                joined.append(self._begin(columns, env_index, self._seeds[env_index]))
            else:
                self._generators[env_index] = getattr(_bit_generator(self._envs[env_index]), "state", {})
                joined.append(self._begin(columns, env_index, seed=None))
        return [(0, Rows(env_indices, final))], episodes, joined

    def _begin(self, columns: Arrays, env_index: int, seed: int | None) -> NewAgent:
        self._began[env_index], self._returns[env_index] = self._clock, 0.0
        self._totals[env_index] = {}
        self._own_states[env_index] = self._own[env_index].states()
        columns["reward"][env_index] = 0
        try:
            observation, info = reset_env(self._envs[env_index], seed)
            self._action_space.check(self._envs[env_index].action_space)
            self._write(columns, env_index, observation, info)
        except Exception as error:
            raise self._error(error, env_index) from error
        return NewAgent(env_index, self._first_env + env_index, ONLY_AGENT, 0)

    def _check(self, columns: Arrays, env_indices: Array, final: bool = False) -> None:
        try:
            self._reader.check(columns, final)
        except SpaceViolation as error:
            raise self._error(error, int(env_indices[error.row])) from None

    def _error(self, error: Exception, env_index: int) -> Exception:
        return env_error(error, self._first_env + env_index, self._clock)

    def configure(self, attributes: Mapping[str, Any]) -> None:
        for env in self._envs:
            set_attributes(env, attributes)

    def state_dict(self) -> dict[str, Any]:
        needed = min(self._clock - min(self._began), len(self._history))
        recent = islice(self._history, len(self._history) - needed, None)
        return {
            "clock": self._clock,
            "began": list(self._began),
            "returns": list(self._returns),
            "seeds": list(self._seeds),
            "generators": list(self._generators),
            "own_generators": list(self._own_states),
            "actions": [np.stack(leaf) for leaf in zip(*recent, strict=True)],
            "due": self._ready,
            "lasting": self.lasting_state(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> StepResult:
        self._clock = state["clock"]
        self._began, self._returns = list(state["began"]), list(state["returns"])
        self._seeds, self._generators = list(state["seeds"]), list(state["generators"])
        self._own_states = list(state.get("own_generators", [{}] * self.num_envs))
        self._history = deque(zip(*state["actions"], strict=True), maxlen=REPLAY_LIMIT)
        self._ready = concatenate([state["due"]])
        joined = []
        for env_index, attributes in enumerate(state.get("lasting") or [{}] * self.num_envs):
            replay = partial(self._replay, env_index, state["actions"])
            if not lasting.replayed(self._envs[env_index], attributes, replay):
                self._seeds[env_index] = derive_seed(self._seeds[env_index], self._clock)
                self._generators[env_index] = None
                joined.append(self._begin(self._ready, env_index, self._seeds[env_index]))
        self._check(self._ready, self._slots)
        report_restarts(len(joined), self.num_envs)
        return StepResult([Rows(self._slots, self._ready)], joined=joined)

    def _replay(self, env_index: int, actions: Sequence[Array]) -> bool:
        """Replays an env's episode, and returns whether that led to the saved observation and return."""
        env, length = self._envs[env_index], self._clock - self._began[env_index]
        if length > len(self._history):
            return False
        earned, columns = 0.0, self._reader.allocate(self.num_envs)
        totals = self._totals[env_index] = {}
        try:
            generator = self._generators[env_index]
            if generator is not None:
                reset_env(env, self._seeds[env_index])
                _bit_generator(env).state = generator
            self._own[env_index].set_states(self._own_states[env_index])
            observation, info = reset_env(env, self._seeds[env_index] if generator is None else None)
            for action in self._writer.split([leaf[-length:, env_index] for leaf in actions]) if length else ():
                observation, reward, terminated, truncated, info = env.step(action)
                earned += read_reward(reward)
                add_info(totals, info)
                if read_flag(terminated) or read_flag(truncated):
                    return False
            self._write(columns, env_index, observation, info)
        except Exception:  # If the replay diverged, the env may reject the saved actions.
            return False
        replayed, saved = ({name: column[env_index] for name, column in it.items()} for it in (columns, self._ready))
        return earned == self._returns[env_index] and same_rows(replayed, saved)

    def close(self) -> None:
        for env in self._envs:
            env.close()
