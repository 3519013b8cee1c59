"""The adapter for a Gymnasium vector env, in any autoreset mode."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from reinforge.core.errors import EnvError, SettingsError
from reinforge.core.seeding import derive_seed
from reinforge.envs.adapter import Adapter, Rows, StepResult, only_agents
from reinforge.envs.attributes import set_attributes
from reinforge.envs.episodes import BatchLedger, Episode
from reinforge.envs.errors import env_error
from reinforge.envs.fixed_spaces import FixedActionSpace
from reinforge.envs.gym.autoreset import (
    DECLARE_MODE,
    Vector,
    declared_mode,
    final_observations,
    keep_final_observations,
    outermost,
    undeclared_mode,
)
from reinforge.envs.info import EnvInfo
from reinforge.envs.info_columns import InfoColumns, storable_columns
from reinforge.envs.infos import final_numbers
from reinforge.envs.lasting import LastingState
from reinforge.envs.restoring import REPLAY_LIMIT, report_restarts, same_rows
from reinforge.spaces import ActionWriter, AgentSpec, ObservationReader, SpaceViolation
from reinforge.spaces.leaves import Array, Arrays
from reinforge.spaces.observations import mask_of_row
from reinforge.spaces.spec import MASK_KEYS, mask_in
from reinforge.spaces.values import check_rewards, info_of, shaped


def _mask_method(env: Vector) -> Callable[[], Any] | None:
    call = getattr(env.unwrapped, "call", None)
    own = outermost(env, "action_masks")
    if own is None and call and all(call("has_wrapper_attr", "action_masks")):
        return lambda: list(call("action_masks"))
    return own  # type: ignore[no-any-return]


def _row_of(batch: Any, row: int) -> Any:
    if isinstance(batch, Mapping):
        marks = {f"_{key}" for key in batch}
        return {key: _row_of(value, row) for key, value in batch.items() if key not in marks}
    if isinstance(batch, tuple):
        return tuple(_row_of(value, row) for value in batch)
    return batch[row]


def _own_mask(info: Any, env_index: int, num_envs: int) -> Any:
    """Returns one env's info, which may hold only its action mask. Splitting the rest at every step would be slow."""
    if isinstance(info, Mapping):
        info = {name: info[name] for key in MASK_KEYS for name in (key, f"_{key}") if name in info}
    return info_of(info, env_index, num_envs)


def set_vector_attributes(env: Vector, attributes: Mapping[str, Any]) -> None:
    """Sets each attribute in all envs of a vector env, or on the vector env if it has no `set_attr`."""
    inner: Any = env.unwrapped
    if not hasattr(inner, "set_attr"):
        set_attributes(env, attributes)
        return
    for name, value in attributes.items():
        if not all(inner.call("has_wrapper_attr", name)):
            raise SettingsError(f"the env has no attribute '{name}'.")
        inner.set_attr(name, [deepcopy(value) for _ in range(env.num_envs)])


class VectorEnvs(Adapter):
    """An adapter for a Gymnasium vector env. Each env has one agent, whose slot is the env's index.

    In next-step mode, an env whose episode has ended spends one step on its reset. Its agent does not act in that step,
    and the step is not counted.
    """

    def __init__(self, env: Vector, seed: int, first_env: int, wanted: InfoColumns) -> None:
        self._env = env
        self._wanted = wanted
        self._first_env = first_env
        self._masks = _mask_method(env)
        self._mode = declared_mode(env)
        keep_final_observations(env)
        self._slots = np.arange(env.num_envs)
        observation, info = env.reset(seed=seed)
        in_info = mask_in(_own_mask(info, 0, env.num_envs))
        first_mask = in_info
        if self._masks and in_info is None:
            first_mask = info_of(self._masks(), 0, env.num_envs)
        spec = AgentSpec.discover(
            env.single_observation_space,
            env.single_action_space,
            in_info=in_info is not None,
            has_method=self._masks is not None,
            first_mask=first_mask,
        )
        self._reader = ObservationReader(spec)
        self._writer = ActionWriter(spec)
        self.readers = [self._reader]
        self.info = EnvInfo(env.num_envs, [spec], sets_num_envs=True)
        self._action_space = FixedActionSpace(env.single_action_space)
        self._begin(seed, observation, info)
        self._lasting = LastingState([env])

    def _begin(self, seed: int, observation: Any, info: Any) -> None:
        self._seed = seed
        self._clock = 0
        # The envs share one random generator, so they can be restored only by replaying every step since the seeding.
        self._history: list[Sequence[Array]] = []
        self._sent: Sequence[Array] = ()
        self._ledger = BatchLedger(self.num_envs)
        self._resetting = self._slots[:0]
        try:
            columns = self._read(observation, info, self._slots[:0]) | {"reward": np.zeros(self.num_envs)}
            self._ready = self._checked(columns | self._spent(), self._slots)
        except SpaceViolation as error:
            raise self._error(error) from None

    def _error(self, error: Exception) -> Exception:
        if isinstance(error, SpaceViolation) and error.row is not None:
            return env_error(error, self._first_env + error.row, self._clock)
        return env_error(error, None, self._clock)

    def _read(self, observation: Any, info: Any, final: Array) -> Arrays:
        """Copies a batched observation into new columns. The envs listed in `final` need no action mask."""
        spec = self._reader.spec
        columns = self._reader.allocate(self.num_envs)
        self._reader.write_batch(columns, observation, self.num_envs)
        given = self._wanted.given(info_of(info, env_index, self.num_envs) for env_index in range(self.num_envs))
        if spec.mask == "method" and self._masks is not None:
            info = {"action_mask": self._masks()}
        if spec.mask or mask_in(info) is not None:
            for env_index in range(self.num_envs):
                own = mask_of_row(spec, observation, env_index, self.num_envs)
                try:
                    self._reader.write_mask(
                        columns, env_index, own, _own_mask(info, env_index, self.num_envs), env_index in final
                    )
                except SpaceViolation as error:
                    raise SpaceViolation(str(error), env_index) from None
        return columns | given

    def _spent(self) -> Arrays:
        return self._ledger.totals.columns_for(self._wanted.costs)

    def _checked(self, columns: Arrays, indices: Array, final: bool = False) -> Rows:
        if indices is not self._slots:
            columns = {name: column.take(indices, axis=0) for name, column in columns.items()}
        try:
            self._reader.check(columns, final)
        except SpaceViolation as error:
            raise SpaceViolation(str(error), int(indices[error.row])) from None
        return Rows(indices, columns)

    def start(self) -> StepResult:
        return StepResult([self._ready], joined=only_agents(self._slots, self._first_env))

    def step(self, actions: Sequence[Sequence[Array]]) -> StepResult:
        sent = actions[0]
        if len(self._resetting):
            # The vector env ignores the action of an env that is resetting, but may still check that it is valid.
            sent = [column.copy() for column in self._sent]
            for column, fresh in zip(sent, actions[0], strict=False):
                column[self._ready.slot] = fresh
        return self._send(sent)

    def _send(self, actions: Sequence[Array]) -> StepResult:
        self._sent = actions
        self._clock += 1
        if self._clock <= REPLAY_LIMIT:
            self._history.append(actions)
        else:
            self._history.clear()
        try:
            return self._receive(*self._env.step(self._writer.batch(actions)))
        except Exception as error:
            raise self._error(error) from error

    def _one_each(self, name: str, values: Any) -> Array:
        """Returns a step's rewards or flags as an array [envs]."""
        if type(values) is np.ndarray and values.shape == self._slots.shape and values.dtype.kind != "O":
            return values
        try:
            return shaped(name, values, self._slots.shape)
        except SpaceViolation:
            raise SpaceViolation(
                f"{name} should hold one number for each of {self.num_envs} envs: {values!r:.80}"
            ) from None

    def _receive(self, observation: Any, reward: Any, terminated: Any, truncated: Any, info: Any) -> StepResult:
        reset = self._resetting
        reward = self._one_each("reward", reward).astype(np.float64)
        self._latest_info = info
        terminated = self._one_each("terminated", terminated)
        # An env without a time limit may give a single False.
        if np.ndim(truncated):
            truncated = self._one_each("truncated", truncated)
        done = np.logical_or(terminated, truncated)
        if len(reset):
            self._check_reset_step(reward, done)
        reward[reset] = 0
        done[reset] = False
        check_rewards(reward)
        self._ledger.add(reward, idle=reset if len(reset) else None)
        ended = np.flatnonzero(done)
        if self._mode is None and len(ended):
            self._mode = declared_mode(self._env) or undeclared_mode(self._env, info)
        same_step = self._mode is AutoresetMode.SAME_STEP
        if info is not None and len(info):
            self._add_infos(info, done)
        columns = self._read(observation, info, ended[:0] if same_step else ended)
        columns["reward"] = reward
        steps = self.num_envs - len(reset)
        ready = self._slots
        self._resetting = ended[:0]
        finished = []
        episodes = []
        if len(ended):
            self._action_space.check(self._env.single_action_space)
            if same_step:
                final = self._final_columns(columns, info, ended, terminated)
            else:
                final = columns
            final = final | self._spent() | {"terminated": np.asarray(terminated, bool)}
            finished.append((0, self._checked(final, ended, final=True)))
            episodes = self._episodes(ended, info)
            columns["reward"][ended] = 0
            if self._mode is AutoresetMode.NEXT_STEP:
                ready = np.flatnonzero(~done)
                self._resetting = ended
            else:
                reset = ended
            if self._mode is AutoresetMode.DISABLED:
                fresh = self._read(*self._env.reset(options={"reset_mask": done}), np.flatnonzero(~done))
                for name, column in fresh.items():
                    columns[name][ended] = column[ended]
        self._ready = self._checked(columns | self._spent(), ready)
        joined = only_agents(reset, self._first_env)
        return StepResult([self._ready if len(ready) else None], steps, finished, episodes, joined)

    def _check_reset_step(self, reward: Array, done: Array) -> None:
        """In next-step mode, the step after an episode's end has no outcome, unless a wrapper changes rewards."""
        is_bare = self._env is self._env.unwrapped
        if done[self._resetting].any() or (is_bare and reward[self._resetting].any()):
            raise SpaceViolation(
                "it declares that it resets in the step after an episode ends, but that step gave a reward or ended "
                f"another episode. {DECLARE_MODE}"
            )

    def _add_infos(self, info: Any, done: Array) -> None:
        self._wanted.check(info)
        stepped = np.ones(self.num_envs, np.bool_)
        stepped[self._resetting] = False
        final = self._final_info(info)
        if final is not info:
            # For an env that has reset in this step, the info itself is that of the reset.
            self._ledger.totals.add(final, done)
            stepped &= ~done
        self._ledger.totals.add(info, stepped)

    def _final_info(self, info: Any) -> Any:
        if self._mode is AutoresetMode.SAME_STEP and isinstance(info, Mapping):
            return info.get("final_info", info)
        return info

    def _episodes(self, ended: Array, info: Any) -> list[Episode]:
        info = self._final_info(info)
        episodes = []
        for env_index in ended.tolist():
            finals = final_numbers(info_of(info, env_index, self.num_envs))
            episodes.append(self._ledger.take(env_index).episode(self._first_env + env_index, finals))
        return episodes

    def _final_columns(self, columns: Arrays, info: Any, ended: Array, terminated: Array) -> Arrays:
        final = {name: column.copy() for name, column in columns.items()}
        observations = final_observations(info)
        for env_index in ended.tolist():
            if observations is None and not terminated[env_index]:
                raise SpaceViolation(
                    "the env resets in the same step, so after a truncation its info needs 'final_obs'", env_index
                )
            observation = None if observations is None else _row_of(observations, env_index)
            own_info = None
            if observation is not None:
                own_info = _own_mask(info.get("final_info", {}), env_index, self.num_envs)
            if not self._reader.write_final(final, env_index, observation, own_info, terminated[env_index]):
                self._reader.repeat(final, env_index, self._ready.columns, env_index)
        return final

    def _configure(self, attributes: Mapping[str, Any]) -> None:
        set_vector_attributes(self._env, attributes)

    def state_dict(self) -> dict[str, Any]:
        actions = [np.stack(leaf) for leaf in zip(*self._history, strict=True)]
        return {
            "seed": self._seed,
            "clock": self._clock,
            "actions": actions,
            "returns": self._ledger.earned.copy(),
            "totals": self._ledger.totals.state_dict(),
            "ready": storable_columns(self._ready.columns),
            "lasting": self.lasting_state(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> StepResult:
        is_restored = self._replay(state)
        self._lasting.restore(state["lasting"])
        if is_restored:
            return StepResult([self._ready if len(self._ready.slot) else None])
        report_restarts(self.num_envs, self.num_envs)
        return self._reset_all(state["clock"])._replace(lost=(self._first_env + self._slots).tolist())

    def _reset_all(self, clock: int) -> StepResult:
        seed = derive_seed(self._seed, clock)
        self._begin(seed, *self._env.reset(seed=seed))
        return self.start()

    def _replay(self, state: Mapping[str, Any]) -> bool:
        self._begin(state["seed"], *self._env.reset(seed=state["seed"]))
        try:
            for actions in zip(*state["actions"], strict=True):
                self._send(actions)
        except EnvError:  # If the replay diverged, the env may reject the saved actions.
            return False
        if state["returns"] is not None and not np.array_equal(self._ledger.earned, state["returns"]):
            return False
        if state["totals"] is not None:
            # The replay's infos may differ, as its costs do if `set_env` changed a price within the episode.
            self._ledger.totals.load_state_dict(state["totals"])
            self._ready.columns.update({name: column[self._ready.slot] for name, column in self._spent().items()})
        return bool(self._clock == state["clock"]) and same_rows(storable_columns(self._ready.columns), state["ready"])

    def close(self) -> None:
        self._env.close()
