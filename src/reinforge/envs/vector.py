"""The adapter for a Gymnasium vector env, in any autoreset mode."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from reinforge.core.contract import ActionWriter, AgentSpec, Breach, ObservationReader
from reinforge.core.contract.observations import all_finite, conform, is_omitted, pick
from reinforge.core.contract.spec import MASK_KEYS, mask_in
from reinforge.core.contract.values import shaped
from reinforge.core.errors import EnvError, SettingsError
from reinforge.core.seeding import derive_seed
from reinforge.core.spaces import Array, Arrays
from reinforge.envs.adapter import (
    ONLY_AGENT,
    REPLAY_LIMIT,
    Adapter,
    Arrivals,
    Episode,
    Life,
    Rows,
    env_error,
    report_restarts,
    same_rows,
    set_attributes,
)
from reinforge.envs.infos import info_of, numbers_in

logger = logging.getLogger("reinforge")

Vector = VectorEnv[Any, Any, Any]


def _outermost(env: Vector, attribute: str) -> Any:
    layer: Any = env
    while layer is not None and getattr(layer, attribute, None) is None:
        layer = getattr(layer, "env", None)
    return getattr(layer, attribute, None)


def declared_mode(env: Vector) -> AutoresetMode | None:
    # The attribute comes first, since instances share their metadata and overwrite each other's entry.
    declared = _outermost(env, "autoreset_mode") or (getattr(env, "metadata", None) or {}).get("autoreset_mode")
    return AutoresetMode(declared) if declared else None


def final_observations(info: Any) -> Any:
    """Where an env that resets in the same step keeps them. Gymnasium used the longer name before version 1.0."""
    return next((info[key] for key in ("final_obs", "final_observation") if key in (info or ())), None)


def _mask_method(env: Vector) -> Callable[[], Any] | None:
    call = getattr(env.unwrapped, "call", None)
    if (own := _outermost(env, "action_masks")) is None and call and all(call("has_wrapper_attr", "action_masks")):
        return lambda: list(call("action_masks"))
    return own  # type: ignore[no-any-return]


def _row_of(batch: Any, row: int) -> Any:
    if isinstance(batch, Mapping):
        return {key: _row_of(value, row) for key, value in batch.items() if not str(key).startswith("_")}
    return tuple(_row_of(value, row) for value in batch) if isinstance(batch, tuple) else batch[row]


def _own_mask(info: Any, world: int, worlds: int) -> Any:
    """The info of one env, with at least its mask. The rest would take long to split in every step."""
    if isinstance(info, Mapping):
        info = {name: info[name] for key in MASK_KEYS for name in (key, f"_{key}") if name in info}
    return info_of(info, world, worlds)


def set_vector_attributes(env: Vector, attributes: Mapping[str, Any]) -> None:
    inner: Any = env.unwrapped
    if not hasattr(inner, "set_attr"):
        set_attributes(env, attributes)
        return
    for name, value in attributes.items():
        if not all(inner.call("has_wrapper_attr", name)):
            raise SettingsError(f"the env has no attribute '{name}'.")
        inner.set_attr(name, [value] * env.num_envs)


def _assumed_mode(info: Any) -> AutoresetMode:
    """For an env that declares none, from the info of a step in which an episode ended."""
    if final_observations(info) is not None:
        return AutoresetMode.SAME_STEP
    logger.warning(
        "The vector env does not declare metadata['autoreset_mode'], so it is taken to reset in the step after an "
        "episode ends. If it resets in the same step, each episode loses its first step: declare 'SameStep'. "
        "`reinforge check` finds out which it does."
    )
    return AutoresetMode.NEXT_STEP


class VectorEnvs(Adapter):
    """One agent in each world, whose slot is the world's index.

    In next-step mode a world that has ended spends one step on its reset. It is not due then, and no step is counted.
    """

    brings_worlds = True

    def __init__(self, env: Vector, seed: int, first_world: int = 0) -> None:
        self._env, self._first_world = env, first_world
        self._masks = _mask_method(env)
        self._mode = declared_mode(env)
        self.worlds = env.num_envs
        self._slots = np.arange(self.worlds)
        observation, info = env.reset(seed=seed)
        spec = AgentSpec.discover(
            env.single_observation_space,
            env.single_action_space,
            in_info=mask_in(_own_mask(info, 0, self.worlds)) is not None,
            has_method=self._masks is not None,
        )
        self._reader, self._writer = ObservationReader(spec), ActionWriter(spec)
        self.readers, self.agents = [self._reader], {ONLY_AGENT: 0}
        self._begin(seed, observation, info)

    def _begin(self, seed: int, observation: Any, info: Any) -> None:
        self._seed, self._clock = seed, 0
        # The worlds share one generator, so they can be restored only by replaying everything since the seed.
        self._history: list[Sequence[Array]] = []
        self._sent: Sequence[Array] = ()
        self._returns, self._lengths = np.zeros(self.worlds), np.zeros(self.worlds, np.int64)
        self._resetting = self._slots[:0]
        try:
            columns = self._read(observation, info, self._slots[:0]) | {"reward": np.zeros(self.worlds)}
            self._due = self._checked(columns, self._slots)
        except Breach as error:
            raise env_error(error, error.row, 0) from None

    def _read(self, observation: Any, info: Any, final: Array) -> Arrays:
        """Copies a batched observation. The worlds in `final` need no mask."""
        spec, columns = self._reader.spec, self._reader.allocate(self.worlds)
        for leaf in self._reader.leaves:
            columns[leaf.name][...] = conform(leaf, pick(observation, leaf.path), (self.worlds, *leaf.shape))
        if spec.mask == "method" and self._masks is not None:
            info = {"action_mask": self._masks()}
        if spec.mask or mask_in(info) is not None:
            for world in range(self.worlds):
                own = _row_of(observation, world) if spec.mask_path else None
                try:
                    self._reader.write_mask(columns, world, own, _own_mask(info, world, self.worlds), world in final)
                except Breach as error:
                    raise Breach(str(error), world) from None
        return columns

    def _checked(self, columns: Arrays, worlds: Array, final: bool = False) -> Rows:
        if worlds is not self._slots:
            columns = {name: column.take(worlds, axis=0) for name, column in columns.items()}
        try:
            self._reader.check(columns, final)
        except Breach as error:
            raise Breach(str(error), int(worlds[error.row])) from None
        return Rows(worlds, columns)

    def start(self) -> Arrivals:
        return Arrivals([self._due], joined=self._lives(self._slots))

    def _lives(self, worlds: Array) -> list[Life]:
        return [Life(world, self._first_world + world, ONLY_AGENT, 0) for world in worlds.tolist()]

    def step(self, actions: Sequence[Sequence[Array]]) -> Arrivals:
        sent = actions[0]
        if len(self._resetting):
            # The env ignores the action of a resetting world, but may still check it.
            sent = [column.copy() for column in self._sent]
            for column, fresh in zip(sent, actions[0], strict=False):
                column[self._due.slot] = fresh
        return self._send(sent)

    def _send(self, actions: Sequence[Array]) -> Arrivals:
        self._sent = actions
        self._clock += 1
        if self._clock <= REPLAY_LIMIT:
            self._history.append(actions)
        else:
            self._history.clear()
        try:
            return self._receive(*self._env.step(self._writer.batch(actions)))
        except Exception as error:
            raise env_error(error, error.row if isinstance(error, Breach) else None, self._clock) from error

    def _one_each(self, name: str, values: Any) -> Array:
        tidy = type(values) is np.ndarray and values.shape == self._slots.shape and values.dtype.kind != "O"
        try:
            return values if tidy else shaped(name, values, self._slots.shape)
        except Breach:
            raise Breach(f"{name} should hold one number for each of {self.worlds} envs: {values!r:.80}") from None

    def _receive(self, observation: Any, reward: Any, terminated: Any, truncated: Any, info: Any) -> Arrivals:
        reset, reward, self._info = self._resetting, self._one_each("reward", reward).astype(np.float64), info
        terminated = self._one_each("terminated", terminated)
        # An env without a time limit may give a single False.
        done = np.logical_or(terminated, self._one_each("truncated", truncated) if np.ndim(truncated) else truncated)
        reward[reset], done[reset] = 0, False
        if not all_finite(reward):
            world = int(np.argmin(np.isfinite(reward)))
            raise Breach(f"reward is {reward[world]}", world)
        self._returns += reward
        self._lengths += 1
        self._lengths[reset] = 0
        ended = np.flatnonzero(done)
        if self._mode is None and len(ended):
            self._mode = _assumed_mode(info)
        same_step = self._mode is AutoresetMode.SAME_STEP
        columns = self._read(observation, info, ended[:0] if same_step else ended)
        columns["reward"] = reward
        steps, due, self._resetting = self.worlds - len(reset), self._slots, ended[:0]
        finished, episodes = [], []
        if len(ended):
            final = self._final_columns(columns, info, ended, terminated) if same_step else columns
            finished.append((0, self._checked(final | {"terminated": np.asarray(terminated, bool)}, ended, final=True)))
            episodes = self._episodes(ended, info)
            self._returns[ended], self._lengths[ended], columns["reward"][ended] = 0, 0, 0
            if self._mode is AutoresetMode.NEXT_STEP:
                due, self._resetting = np.flatnonzero(~done), ended
            else:
                reset = ended
            if self._mode is AutoresetMode.DISABLED:
                fresh = self._read(*self._env.reset(options={"reset_mask": done}), np.flatnonzero(~done))
                for name, column in fresh.items():
                    columns[name][ended] = column[ended]
        self._due = self._checked(columns, due)
        return Arrivals([self._due if len(due) else None], steps, finished, episodes, self._lives(reset))

    def _final_info(self, info: Any) -> Any:
        same_step = self._mode is AutoresetMode.SAME_STEP and isinstance(info, Mapping)
        return info.get("final_info", info) if same_step else info

    def _episodes(self, ended: Array, info: Any) -> list[Episode]:
        info, outcomes = (
            self._final_info(info),
            (it.tolist() for it in (ended, self._lengths[ended], self._returns[ended])),
        )
        episodes = []
        for world, length, earned in zip(*outcomes, strict=True):
            numbers = numbers_in(info_of(info, world, self.worlds))
            episodes.append(Episode(self._first_world + world, length, {ONLY_AGENT: earned}, info=numbers))
        return episodes

    def _final_columns(self, columns: Arrays, info: Any, ended: Array, terminated: Array) -> Arrays:
        final, observations = {name: column.copy() for name, column in columns.items()}, final_observations(info)
        for world in ended.tolist():
            if observations is None and not terminated[world]:
                raise Breach("the env resets in the same step, so after a truncation its info needs 'final_obs'", world)
            observation = None if observations is None else _row_of(observations, world)
            if is_omitted(observation, terminated[world]):
                self._reader.repeat(final, world, self._due.columns, world)
            else:
                own_info = _own_mask(info.get("final_info", {}), world, self.worlds)
                self._reader.write(final, world, observation, own_info, final=True)
        return final

    def configure(self, attributes: Mapping[str, Any]) -> None:
        set_vector_attributes(self._env, attributes)

    def state_dict(self) -> dict[str, Any]:
        actions = [np.stack(leaf) for leaf in zip(*self._history, strict=True)]
        return {"seed": self._seed, "clock": self._clock, "actions": actions, "due": self._due.columns}

    def load_state_dict(self, state: Mapping[str, Any]) -> Arrivals:
        if self._replay(state):
            return Arrivals([self._due if len(self._due.slot) else None])
        report_restarts(self.worlds, self.worlds)
        seed = derive_seed(state["seed"], state["clock"])
        self._begin(seed, *self._env.reset(seed=seed))
        return self.start()

    def _replay(self, state: Mapping[str, Any]) -> bool:
        self._begin(state["seed"], *self._env.reset(seed=state["seed"]))
        try:
            for actions in zip(*state["actions"], strict=True):
                self._send(actions)
        except EnvError:  # An episode that went another way may refuse the saved actions.
            return False
        return bool(self._clock == state["clock"]) and same_rows(self._due.columns, state["due"])

    def close(self) -> None:
        self._env.close()
