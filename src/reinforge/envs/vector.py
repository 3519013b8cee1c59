"""The adapter for a Gymnasium vector env, in any autoreset mode."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from reinforge.contract import ActionWriter, AgentSpec, Breach, ObservationReader
from reinforge.contract.observations import all_finite, conform, pick
from reinforge.contract.spec import MASK_KEYS, mask_in
from reinforge.envs.adapter import (
    ONLY_AGENT,
    REPLAY_LIMIT,
    Adapter,
    Arrivals,
    Episode,
    Life,
    Rows,
    env_error,
    numbers_in,
    report_restarts,
    same_rows,
    set_attributes,
)
from reinforge.errors import EnvError, SettingsError
from reinforge.seeding import derive_seed
from reinforge.spaces import Array, Arrays

Vector = VectorEnv[Any, Any, Any]


def _outermost(env: Vector, attribute: str) -> Any:
    layer: Any = env
    while layer is not None and getattr(layer, attribute, None) is None:
        layer = getattr(layer, "env", None)
    return getattr(layer, attribute, None)


def _autoreset_mode(env: Vector) -> AutoresetMode:
    # The attribute comes first, since instances share their metadata and overwrite each other's entry.
    declared = getattr(env, "metadata", {}).get("autoreset_mode", AutoresetMode.NEXT_STEP)
    return AutoresetMode(_outermost(env, "autoreset_mode") or declared)


def _mask_method(env: Vector) -> Callable[[], Any] | None:
    call = getattr(env.unwrapped, "call", None)
    if (own := _outermost(env, "action_masks")) is None and call and all(call("has_wrapper_attr", "action_masks")):
        return lambda: list(call("action_masks"))
    return own  # type: ignore[no-any-return]


def _row_of(batch: Any, row: int) -> Any:
    if isinstance(batch, Mapping):
        return {key: _row_of(value, row) for key, value in batch.items() if not str(key).startswith("_")}
    return tuple(_row_of(value, row) for value in batch) if isinstance(batch, tuple) else batch[row]


def _own_info(info: Mapping[str, Any], keys: Iterable[str], row: int) -> dict[str, Any]:
    """These entries of one env's info. A vector info marks under `_key` which envs gave `key`."""
    given = [key for key in keys if key in info and (f"_{key}" not in info or info[f"_{key}"][row])]
    batched = [
        key for key in given if not key.startswith("_") and isinstance(info[key], Mapping | tuple | list | np.ndarray)
    ]
    return {key: _row_of(info[key], row) for key in batched}


def set_vector_attributes(env: Vector, attributes: Mapping[str, Any]) -> None:
    inner: Any = env.unwrapped
    if not hasattr(inner, "set_attr"):
        set_attributes(env, attributes)
        return
    for name, value in attributes.items():
        if not all(inner.call("has_wrapper_attr", name)):
            raise SettingsError(f"the env has no attribute '{name}'.")
        inner.set_attr(name, [value] * env.num_envs)


class VectorEnvs(Adapter):
    """One agent in each world, whose slot is the world's index.

    In next-step mode a world that has ended spends one step on its reset. It is not due then, and no step is counted.
    """

    brings_worlds = True

    def __init__(self, env: Vector, seed: int, first_world: int = 0) -> None:
        self._env, self._first_world = env, first_world
        self._masks = _mask_method(env)
        self._mode = _autoreset_mode(env)
        self.worlds = env.num_envs
        self._slots = np.arange(self.worlds)
        observation, info = env.reset(seed=seed)
        spec = AgentSpec.discover(
            env.single_observation_space,
            env.single_action_space,
            in_info=mask_in(info) is not None,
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
                    self._reader.write_mask(columns, world, own, _own_info(info, MASK_KEYS, world), world in final)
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

    def _receive(self, observation: Any, reward: Any, terminated: Any, truncated: Any, info: Any) -> Arrivals:
        reset, reward = self._resetting, np.array(reward, np.float64)
        if reward.shape != (self.worlds,):
            raise Breach(f"reward has shape {reward.shape}, not ({self.worlds},)")
        done = np.logical_or(terminated, truncated)
        reward[reset], done[reset] = 0, False
        if not all_finite(reward):
            world = int(np.argmin(np.isfinite(reward)))
            raise Breach(f"reward is {reward[world]}", world)
        self._returns += reward
        self._lengths += 1
        self._lengths[reset] = 0
        ended = np.flatnonzero(done)
        same_step = self._mode is AutoresetMode.SAME_STEP
        columns = self._read(observation, info, ended[:0] if same_step else ended)
        columns["reward"] = reward
        steps, due, self._resetting = self.worlds - len(reset), self._slots, ended[:0]
        finished, episodes = [], []
        if len(ended):
            final = self._final_columns(columns, info, ended) if same_step else columns
            finished.append((0, self._checked(final | {"terminated": np.asarray(terminated, bool)}, ended, final=True)))
            outcomes = zip(ended.tolist(), self._lengths[ended].tolist(), self._returns[ended].tolist(), strict=True)
            first = self._first_world
            episodes = [Episode(first + world, length, {ONLY_AGENT: earned}) for world, length, earned in outcomes]
            if final_info := info.get("final_info") if same_step else info:
                per_world = [key for key, it in final_info.items() if getattr(it, "shape", ()) == done.shape]
                for episode in episodes:
                    episode.info = numbers_in(_own_info(final_info, per_world, episode.world - first))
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

    def _final_columns(self, columns: Arrays, info: Mapping[str, Any], ended: Array) -> Arrays:
        if "final_obs" not in info:
            raise Breach("the env resets in the same step, but its info lacks 'final_obs'")
        final = {name: column.copy() for name, column in columns.items()}
        for world in ended.tolist():
            own_info = _own_info(info.get("final_info", {}), MASK_KEYS, world)
            self._reader.write(final, world, _row_of(info["final_obs"], world), own_info, final=True)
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
