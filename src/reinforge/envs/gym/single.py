"""The adapter for a list of ordinary Gymnasium envs."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any

import gymnasium as gym
import numpy as np

from reinforge.core.errors import ReinforgeError
from reinforge.core.seeding import derive_seed
from reinforge.envs import lasting
from reinforge.envs.adapter import NewAgent, Rows, StepResult, only_agents
from reinforge.envs.attributes import set_attributes
from reinforge.envs.episodes import EpisodeLedger
from reinforge.envs.errors import OLD_API, another_copy, env_error
from reinforge.envs.fixed_spaces import FixedActionSpace
from reinforge.envs.info import ONLY_AGENT, EnvInfo
from reinforge.envs.infos import final_numbers
from reinforge.envs.randomness import OwnGenerators
from reinforge.envs.restoring import REPLAY_LIMIT, report_restarts, same_rows
from reinforge.envs.unroll import Endings, Replayable, Segment, UnrollingAdapter, Wiring, unroll
from reinforge.spaces import ActionWriter, AgentSpec, ObservationReader, SpaceViolation
from reinforge.spaces.leaves import Array, Arrays, concatenate
from reinforge.spaces.spec import mask_in
from reinforge.spaces.values import read_flag, read_reward

Env = gym.Env[Any, Any]


def reset_env(env: Env, seed: int | None) -> tuple[Any, Any]:
    """Resets the env, and returns its observation and info after checking their form."""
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


def mask_from_method(env: Env) -> Any:
    """Returns the result of the env's `action_masks`, which may also be a property."""
    method = env.get_wrapper_attr("action_masks")
    return method() if callable(method) else method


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
        self._envs = list(envs)
        self._first_env = first_env
        self._stride = stride
        self._slots = np.arange(len(envs))
        self._clock = 0
        self._ledgers = [EpisodeLedger() for _ in envs]
        # An episode is restored from the env's seed, the state of its generator before the reset, and the actions
        # since. The generator state is None if the episode began with the seeded reset.
        self._seeds = list(seeds)
        self._generators: list[Mapping[str, Any] | None] = [None] * len(envs)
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
            failure = self._error(error, env_index)
            if env_index:
                raise another_copy(failure) from error
            raise failure from error
        self._ready = columns | {"reward": np.zeros(self.num_envs)}
        self._own = [OwnGenerators(env) for env in envs]
        self._lasting = lasting.LastingState(envs)

    def _prepare(self, in_info: Any) -> None:
        env = self._envs[0]
        has_method = env.has_wrapper_attr("action_masks")
        first_mask = in_info
        if has_method and in_info is None:
            first_mask = mask_from_method(env)
        spec = AgentSpec.discover(
            env.observation_space,
            env.action_space,
            in_info=in_info is not None,
            has_method=has_method,
            first_mask=first_mask,
        )
        self._reader = ObservationReader(spec)
        self._writer = ActionWriter(spec)
        self.readers = [self._reader]
        self.finite_columns = self._reader.finite_columns
        self.info = EnvInfo(len(self._envs), [spec], unrolls_on="tape")
        self._has_mask_method = spec.mask == "method"
        self._write: Callable[[Arrays, int, Any, Any], None]
        if self._has_mask_method:
            self._write = self._write_with_method
        else:
            self._write = self._reader.write
        self._action_space = FixedActionSpace(env.action_space)

    def _write_with_method(self, columns: Arrays, row: int, observation: Any, info: Any) -> None:
        self._reader.write(columns, row, observation, {"action_mask": mask_from_method(self._envs[row])})

    def _write_final(self, columns: Arrays, row: int, observation: Any, info: Any, terminated: bool) -> None:
        self._action_space.check(self._envs[row].action_space)
        if self._has_mask_method and observation is not None:
            try:
                info = {"action_mask": mask_from_method(self._envs[row])}
            except IndexError:
                # A terminated env may stand one past the end of its data.
                if not terminated:
                    raise
        if not self._reader.write_final(columns, row, observation, info, terminated):
            self._reader.repeat(columns, row, self._ready, row)

    def start(self) -> StepResult:
        return StepResult([Rows(self._slots, self._ready)], joined=only_agents(self._slots, self._first_env))

    def _reset_all(self, clock: int) -> StepResult:
        self._ready = concatenate([self._ready])
        self._seeds = [derive_seed(seed, clock) for seed in self._seeds]
        for env_index, seed in enumerate(self._seeds):
            self._begin(self._ready, env_index, seed)
        self.check(self._ready)
        return self.start()

    def step(self, actions: Sequence[Sequence[Array]]) -> StepResult:
        columns = {name: np.empty(column.shape, column.dtype) for name, column in self._ready.items()}
        endings = self.advance(actions[0], columns)
        self.check(columns)
        ready = [Rows(self._slots, columns)]
        if endings is None:
            return StepResult(ready, self.num_envs)
        return StepResult(ready, self.num_envs, [(0, endings.rows)], endings.episodes, endings.joined)

    def advance(self, actions: Sequence[Array], columns: Arrays) -> Endings | None:
        """Steps the envs. It fills `columns` with the rows that then wait, which it does not check."""
        self._history.append(actions)
        self._clock += 1
        ledgers = self._ledgers
        write = self._write
        rewards = columns["reward"]
        ended = []
        env_index = 0
        try:
            for env_index, action in enumerate(self._writer.split(actions)):
                result = self._envs[env_index].step(action)
                try:
                    observation, reward, terminated, truncated, info = result
                except (TypeError, ValueError):
                    check_step(result)
                    raise
                reward = read_reward(reward)
                rewards[env_index] = reward
                ledgers[env_index].add(reward, info)
                if terminated is not False or truncated is not False:
                    terminated = read_flag(terminated)
                    truncated = read_flag(truncated)
                if not terminated and not truncated:
                    write(columns, env_index, observation, info)
                    continue
                ended.append((env_index, terminated, final_numbers(info) if info else {}))
                self._write_final(columns, env_index, observation, info, terminated)
        except Exception as error:
            raise self._error(error, env_index) from error
        endings = self._end_episodes(columns, ended) if ended else None
        self._ready = columns
        return endings

    def check(self, columns: Arrays) -> None:
        self._check(columns, self._slots)

    def unroll(
        self, tape: Replayable, wiring: Wiring, state: Arrays, steps: int, own: slice = slice(None)
    ) -> tuple[Segment, StepResult]:
        segment, ready = unroll(self, self._ready, tape, wiring, state, steps, own)
        return segment, StepResult([Rows(self._slots, ready)])

    def _end_episodes(self, columns: Arrays, ended: list[tuple[int, bool, dict[str, float]]]) -> Endings:
        """Moves the final rows out of `columns`, and puts the first rows of new episodes in their place."""
        env_indices = np.array([env_index for env_index, _, _ in ended])
        final = {name: column.take(env_indices, axis=0) for name, column in columns.items()}
        final["terminated"] = np.array([terminated for _, terminated, _ in ended])
        self._check(final, env_indices, final=True)
        episodes = []
        joined = []
        for env_index, _, finals in ended:
            episodes.append(self._ledgers[env_index].episode(self._first_env + env_index, finals))
            if self._stride:
                self._seeds[env_index] += self._stride
                joined.append(self._begin(columns, env_index, self._seeds[env_index]))
            else:
                self._generators[env_index] = getattr(_bit_generator(self._envs[env_index]), "state", {})
                joined.append(self._begin(columns, env_index, seed=None))
        return Endings(Rows(env_indices, final), episodes, joined)

    def _begin(self, columns: Arrays, env_index: int, seed: int | None) -> NewAgent:
        self._ledgers[env_index] = EpisodeLedger()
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

    def _configure(self, attributes: Mapping[str, Any]) -> None:
        for env in self._envs:
            set_attributes(env, attributes)

    def state_dict(self) -> dict[str, Any]:
        lengths = [ledger.length for ledger in self._ledgers]
        needed = min(max(lengths), len(self._history))
        recent = islice(self._history, len(self._history) - needed, None)
        return {
            "clock": self._clock,
            "lengths": lengths,
            "returns": [ledger.earned for ledger in self._ledgers],
            "totals": [dict(ledger.totals) for ledger in self._ledgers],
            "seeds": list(self._seeds),
            "generators": list(self._generators),
            "own_generators": list(self._own_states),
            "actions": [np.stack(leaf) for leaf in zip(*recent, strict=True)],
            "ready": self._ready,
            "lasting": self.lasting_state(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> StepResult:
        self._clock = state["clock"]
        self._ledgers = list(map(EpisodeLedger, state["lengths"], state["returns"]))
        self._seeds = list(state["seeds"])
        self._generators = list(state["generators"])
        self._own_states = list(state["own_generators"])
        self._history = deque(zip(*state["actions"], strict=True), maxlen=REPLAY_LIMIT)
        self._ready = concatenate([state["ready"]])
        joined = []
        for env_index, attributes in enumerate(state["lasting"]):
            replay = partial(self._replay, env_index, state["actions"])
            if not lasting.replayed(self._envs[env_index], attributes, replay):
                self._seeds[env_index] = derive_seed(self._seeds[env_index], self._clock)
                self._generators[env_index] = None
                joined.append(self._begin(self._ready, env_index, self._seeds[env_index]))
            elif state["totals"] is not None:
                # The replay's infos may differ, as its costs do if `set_env` changed a price within the episode.
                self._ledgers[env_index].totals = dict(state["totals"][env_index])
        self.check(self._ready)
        report_restarts(len(joined), self.num_envs)
        return StepResult([Rows(self._slots, self._ready)], joined=joined, lost=[new.env_index for new in joined])

    def _replay(self, env_index: int, actions: Sequence[Array]) -> bool:
        """Replays an env's episode, and returns whether that led to the saved observation and return."""
        env = self._envs[env_index]
        stored = self._ledgers[env_index]
        length = stored.length
        if length > len(self._history):
            return False
        columns = self._reader.allocate(self.num_envs)
        ledger = EpisodeLedger()
        try:
            generator = self._generators[env_index]
            seed: int | None = self._seeds[env_index]
            if generator is not None:
                reset_env(env, seed)
                _bit_generator(env).state = generator
                seed = None
            self._own[env_index].set_states(self._own_states[env_index])
            observation, info = reset_env(env, seed)
            taken = self._writer.split([leaf[-length:, env_index] for leaf in actions]) if length else ()
            for action in taken:
                observation, reward, terminated, truncated, info = env.step(action)
                ledger.add(read_reward(reward), info)
                if read_flag(terminated) or read_flag(truncated):
                    return False
            self._write(columns, env_index, observation, info)
        except Exception:  # If the replay diverged, the env may reject the saved actions.
            return False
        replayed = {name: column[env_index] for name, column in columns.items()}
        saved = {name: column[env_index] for name, column in self._ready.items()}
        stored.totals = ledger.totals
        return ledger.earned == stored.earned and same_rows(replayed, saved)

    def close(self) -> None:
        for env in self._envs:
            env.close()
