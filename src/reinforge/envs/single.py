"""The adapter for a list of ordinary Gymnasium envs."""

from collections import deque
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import gymnasium as gym
import numpy as np

from reinforge.core.contract import ActionWriter, AgentSpec, Breach, ObservationReader
from reinforge.core.contract.observations import is_omitted
from reinforge.core.contract.spec import mask_in
from reinforge.core.contract.values import read_flag, read_reward
from reinforge.core.errors import ReinforgeError
from reinforge.core.seeding import derive_seed
from reinforge.core.spaces import Array, Arrays
from reinforge.envs.adapter import (
    OLD_API,
    ONLY_AGENT,
    REPLAY_LIMIT,
    Adapter,
    Arrivals,
    Episode,
    Life,
    Rows,
    another_copy,
    concatenate,
    env_error,
    report_restarts,
    same_rows,
    set_attributes,
)
from reinforge.envs.infos import numbers_in

Env = gym.Env[Any, Any]


def reset_env(env: Env, seed: int | None) -> tuple[Any, Any]:
    result = env.reset(seed=seed)
    if not isinstance(result, tuple | list) or len(result) != 2 or not isinstance(result[1], Mapping | None):
        raise Breach(f"reset should return (observation, info), with info a dict, but gave {result!r:.60}. {OLD_API}")
    return result[0], result[1]


def check_step(result: Any) -> Any:
    """What `step` returned, if that is five values."""
    if not isinstance(result, tuple | list) or len(result) != 5:
        if isinstance(result, tuple | list) and len(result) == 4:
            raise Breach(f"step returned four values. {OLD_API}")
        raise Breach(f"step should return (observation, reward, terminated, truncated, info), not {result!r:.60}")
    return result


def _bit_generator(env: Env) -> Any:
    """Older envs put a RandomState in `np_random`. Anything else has none, so its episodes cannot be restored."""
    return getattr(env.np_random, "_bit_generator", None)


class SingleEnvs(Adapter):
    """One agent in each world, whose slot is the world's index here. Outside, worlds count from `first_world`."""

    def __init__(self, envs: Sequence[Env], seeds: Sequence[int], first_world: int = 0) -> None:
        self._envs, self._first_world = list(envs), first_world
        self.worlds = len(envs)
        self._slots = np.arange(self.worlds)
        self._clock = 0
        self._began = [0] * self.worlds
        self._returns = [0.0] * self.worlds
        # To restore an episode: the env's seed, its generator before the reset (None for the seeded one), the actions.
        self._seeds = list(seeds)
        self._generators: list[Mapping[str, Any] | None] = [None] * self.worlds
        self._history: deque[Sequence[Array]] = deque(maxlen=REPLAY_LIMIT)

        world = 0
        try:
            observation, info = reset_env(envs[0], seeds[0])
            self._prepare(in_info=mask_in(info) is not None)
            columns = self._reader.allocate(self.worlds)
            for world, env in enumerate(envs):
                if world:
                    observation, info = reset_env(env, seeds[world])
                self._write(columns, world, observation, info)
            self._reader.check(columns)
        except Breach as error:
            raise self._error(error, world if error.row is None else error.row) from None
        except ReinforgeError:
            raise
        except Exception as error:
            raise (another_copy(self._error(error, world)) if world else self._error(error, world)) from error
        self._due = columns | {"reward": np.zeros(self.worlds)}

    def _prepare(self, in_info: bool) -> None:
        env = self._envs[0]
        spec = AgentSpec.discover(
            env.observation_space, env.action_space, in_info=in_info, has_method=env.has_wrapper_attr("action_masks")
        )
        self._reader, self._writer = ObservationReader(spec), ActionWriter(spec)
        self.readers, self.agents = [self._reader], {ONLY_AGENT: 0}
        self._write = self._write_with_method if spec.mask == "method" else self._reader.write

    def _write_with_method(self, columns: Arrays, row: int, observation: Any, info: Any, final: bool = False) -> None:
        method = self._envs[row].get_wrapper_attr("action_masks")
        self._reader.write(columns, row, observation, {"action_mask": method() if callable(method) else method}, final)

    def start(self) -> Arrivals:
        lives = [Life(world, self._first_world + world, ONLY_AGENT, 0) for world in range(self.worlds)]
        return Arrivals([Rows(self._slots, self._due)], joined=lives)

    def step(self, actions: Sequence[Sequence[Array]]) -> Arrivals:
        self._history.append(actions[0])
        self._clock += 1
        columns, write, returns = self._reader.allocate(self.worlds), self._write, self._returns
        rewards, ended = [], []
        world = 0
        try:
            for world, action in enumerate(self._writer.split(actions[0])):
                result = self._envs[world].step(action)
                try:
                    observation, reward, terminated, truncated, info = result
                except (TypeError, ValueError):
                    check_step(result)
                    raise
                reward = read_reward(reward)
                rewards.append(reward)
                returns[world] += reward
                if terminated is not False or truncated is not False:
                    terminated, truncated = read_flag(terminated), read_flag(truncated)
                if not terminated and not truncated:
                    write(columns, world, observation, info)
                    continue
                ended.append((world, terminated, numbers_in(info)))
                if is_omitted(observation, terminated):
                    self._reader.repeat(columns, world, self._due, world)
                else:
                    write(columns, world, observation, info, True)
        except Exception as error:
            raise self._error(error, world) from error
        columns["reward"] = np.array(rewards)
        changes = self._end_episodes(columns, ended) if ended else ()
        self._check(columns, self._slots)
        self._due = columns
        return Arrivals([Rows(self._slots, columns)], self.worlds, *changes)

    def _end_episodes(
        self, columns: Arrays, ended: list[tuple[int, bool, dict[str, float]]]
    ) -> tuple[list[tuple[int, Rows]], list[Episode], list[Life]]:
        """Moves the final rows out of `columns`, and puts the first rows of new episodes in their place."""
        worlds, terminated = (np.array([it[field] for it in ended]) for field in (0, 1))
        final = {name: column[worlds] for name, column in columns.items()} | {"terminated": terminated}
        self._check(final, worlds, final=True)
        episodes, lives = [], []
        for world, _, info in ended:
            length = self._clock - self._began[world]
            episodes.append(Episode(self._first_world + world, length, {ONLY_AGENT: self._returns[world]}, info=info))
            self._generators[world] = getattr(_bit_generator(self._envs[world]), "state", {})
            lives.append(self._begin(columns, world, seed=None))
        return [(0, Rows(worlds, final))], episodes, lives

    def _begin(self, columns: Arrays, world: int, seed: int | None) -> Life:
        self._began[world], self._returns[world] = self._clock, 0.0
        columns["reward"][world] = 0
        try:
            self._write(columns, world, *reset_env(self._envs[world], seed))
        except Exception as error:
            raise self._error(error, world) from error
        return Life(world, self._first_world + world, ONLY_AGENT, 0)

    def _check(self, columns: Arrays, worlds: Array, final: bool = False) -> None:
        try:
            self._reader.check(columns, final)
        except Breach as error:
            raise self._error(error, int(worlds[error.row])) from None

    def _error(self, error: Exception, world: int) -> Exception:
        return env_error(error, self._first_world + world, self._clock)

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
            "actions": [np.stack(leaf) for leaf in zip(*recent, strict=True)],
            "due": self._due,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> Arrivals:
        self._clock = state["clock"]
        self._began, self._returns = list(state["began"]), list(state["returns"])
        self._seeds, self._generators = list(state["seeds"]), list(state["generators"])
        self._history = deque(zip(*state["actions"], strict=True), maxlen=REPLAY_LIMIT)
        self._due = concatenate([state["due"]])
        joined = []
        for world in range(self.worlds):
            if not self._replay(world, state["actions"]):
                self._seeds[world], self._generators[world] = derive_seed(self._seeds[world], self._clock), None
                joined.append(self._begin(self._due, world, self._seeds[world]))
        self._check(self._due, self._slots)
        report_restarts(len(joined), self.worlds)
        return Arrivals([Rows(self._slots, self._due)], joined=joined)

    def _replay(self, world: int, actions: Sequence[Array]) -> bool:
        """Whether the world's episode could be played again, up to the saved observation and return."""
        env, length = self._envs[world], self._clock - self._began[world]
        if length > len(self._history):
            return False
        earned, columns = 0.0, self._reader.allocate(self.worlds)
        try:
            observation, info = reset_env(env, self._seeds[world])
            if (generator := self._generators[world]) is not None:
                _bit_generator(env).state = generator
                observation, info = reset_env(env, None)
            for action in self._writer.split([leaf[-length:, world] for leaf in actions]) if length else ():
                observation, reward, terminated, truncated, info = env.step(action)
                earned += read_reward(reward)
                if read_flag(terminated) or read_flag(truncated):
                    return False
            self._write(columns, world, observation, info)
        except Exception:  # An episode that went another way may refuse the saved actions.
            return False
        replayed, saved = ({name: column[world] for name, column in it.items()} for it in (columns, self._due))
        return earned == self._returns[world] and same_rows(replayed, saved)

    def close(self) -> None:
        for env in self._envs:
            env.close()
