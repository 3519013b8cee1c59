"""The adapter for a batch of envs that keeps its own state on tensors, as those of Isaac Lab and rsl_rl do."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from reinforge.capture.named import Tensors, to_arrays
from reinforge.core.errors import EnvError
from reinforge.core.seeding import derive_seed
from reinforge.envs.adapter import StepResult
from reinforge.envs.episodes import Episode
from reinforge.envs.errors import env_error
from reinforge.envs.gym.autoreset import final_observations
from reinforge.envs.gym.single import check_step, reset_env
from reinforge.envs.info_columns import InfoColumns
from reinforge.envs.infos import BatchTotals
from reinforge.envs.lasting import Kept, LastingState
from reinforge.envs.restoring import report_unsaved
from reinforge.envs.tensor.batch import TensorBatch
from reinforge.envs.tensor.checks import as_gymnasium, batch_of, flags_of, read_observation
from reinforge.envs.tensor.recognising import is_rsl_rl
from reinforge.spaces import AgentSpec, SpaceViolation
from reinforge.spaces.leaves import Array, Arrays, Space, children
from reinforge.spaces.step_infos import SPENT
from reinforge.spaces.values import info_of, numbers_in

logger = logging.getLogger("reinforge")


def _space_of(observation: Any) -> Space:
    if hasattr(observation, "items"):
        return spaces.Dict({key: _space_of(value) for key, value in observation.items()})
    if not isinstance(observation, Tensor):
        raise SpaceViolation(f"the observation should be a tensor or a dict of tensors, but is {observation!r:.60}")
    if observation.dtype == torch.uint8:
        return spaces.Box(0, 255, observation.shape[1:], np.uint8)
    return spaces.Box(-np.inf, np.inf, observation.shape[1:])


def _checked_extras(extras: Any) -> Mapping[str, Any]:
    if not isinstance(extras, Mapping | None):
        raise SpaceViolation(f"the extras that step returns last should be a dict, but are {extras!r:.60}")
    return extras or {}


class _IsaacLab:
    """An env with Gymnasium's `reset` and `step`, whose values are tensors for the whole batch."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self.inner = getattr(env, "unwrapped", env)

    def start(self, seed: int) -> Any:
        return reset_env(self._env, seed)[0]

    def spaces(self, observation: Any) -> tuple[Space, Space]:
        return as_gymnasium(self.inner.single_observation_space), as_gymnasium(self.inner.single_action_space)

    def step(self, action: Any) -> tuple[Any, Any, Tensor, Tensor, Any]:
        """Returns the observation, the reward, `terminated`, `truncated` and the extras."""
        observation, reward, terminated, truncated, extras = check_step(self._env.step(action))
        shape = (self.inner.num_envs,)
        extras = _checked_extras(extras)
        terminated = flags_of("terminated", terminated, shape)
        truncated = flags_of("truncated", truncated, shape)
        return observation, reward, terminated, truncated, extras

    @property
    def has_finite_horizon(self) -> bool:
        """Whether the time limit is part of the task, so that nothing follows a time-out."""
        return getattr(getattr(self.inner, "cfg", None), "is_finite_horizon", False) is True


class _RslRl(_IsaacLab):
    """An rsl_rl `VecEnv`, which is ready once it is made and declares no spaces."""

    def __init__(self, env: Any) -> None:
        self._env = self.inner = env

    @staticmethod
    def _groups(observation: Any, extras: Any) -> Any:
        # Before version 3 of rsl_rl, the critic's observation came in the extras.
        if isinstance(observation, Tensor):
            critic = extras.get("observations", {}).get("critic")
            if critic is not None:
                return {"policy": observation, "critic": critic}
        return observation

    def start(self, seed: int) -> Any:
        given = self._env.get_observations()
        return self._groups(*given) if isinstance(given, tuple) else given

    def spaces(self, observation: Any) -> tuple[Space, Space]:
        return _space_of(observation), spaces.Box(-np.inf, np.inf, (self._env.num_actions,))

    def step(self, action: Any) -> tuple[Any, Any, Tensor, Tensor, Any]:
        result = self._env.step(action)
        if len(result) != 4:
            raise SpaceViolation(f"step should return (observations, rewards, dones, extras), not {len(result)} values")
        observation, reward, dones, extras = result
        shape = (self._env.num_envs,)
        extras = _checked_extras(extras)
        done = batch_of("dones", dones, shape).bool()
        truncated = done & batch_of("time_outs", extras.get("time_outs", torch.zeros_like(done)), shape).bool()
        return self._groups(observation, extras), reward, done & ~truncated, truncated, extras


class _Extras(NamedTuple):
    """What is kept of a step's extras until the rollout ends."""

    log: dict[str, Any]
    of_each_env: Tensors
    has_final_observations: bool


class StatefulEnvs(TensorBatch):
    """An adapter for an env that resets its finished envs within the step, and may hide their final observations."""

    is_pure = False

    def __init__(self, env: Any, seed: int, first_env: int, wanted: InfoColumns) -> None:
        self._wanted = wanted
        self._api = _RslRl(env) if is_rsl_rl(env) else _IsaacLab(env)
        self._seed = seed
        try:
            first = self._api.start(seed)
        except SpaceViolation as error:
            raise env_error(error, "the tensor env", 0) from None
        spec = AgentSpec.discover(*self._api.spaces(first), in_info=False, has_method=False)
        super().__init__(env, spec, self._api.inner.num_envs, first_env)
        # mjlab calls the policy's group `actor`, where Isaac Lab calls it `policy`.
        has_critic_group = {"actor", "critic"} <= set(children(spec.observation_space) or ())
        self.info = replace(
            self.info,
            sets_num_envs=True,
            critic_keys=("critic",) if has_critic_group else (),
            device=str(getattr(self._api.inner, "device", "cpu")),
        )
        self._extras: list[_Extras] = []
        self._totals = BatchTotals(self.num_envs)
        self._has_warned = False
        self._is_stepping = False
        with self._reporting():
            self.ready = self._read(first) | {"reward": torch.zeros(self.num_envs)}
        if wanted.costs:
            self.ready[SPENT] = torch.zeros(self.num_envs, len(wanted.costs), dtype=torch.float64)
        self._lasting = LastingState([env])

    def failure(self, error: Exception) -> EnvError:
        return env_error(error, "the tensor env", self.clock + len(self._extras) + self._is_stepping)

    def _read(self, observation: Any) -> Tensors:
        columns = read_observation(observation, self._spec, self.num_envs)
        return {name: column.detach().to(self.rollout_step.device) for name, column in columns.items()}

    def _read_final(self, observation: Any) -> Tensors:
        try:
            return self._read(observation)
        except SpaceViolation as error:
            raise SpaceViolation(f"in the extras' final_obs, which must cover all envs, {error}") from None

    @torch.no_grad()
    def advance(self, actions: Sequence[Tensor]) -> Tensors:
        self._is_stepping = True
        with self._reporting():
            action = self._nested([leaf.to(self.info.device, copy=True) for leaf in actions])
            observation, reward, terminated, truncated, extras = self._api.step(action)
            device = self.rollout_step.device
            reward = batch_of("reward", reward, (self.num_envs,)).to(device)
            terminated = terminated.to(device)
            truncated = truncated.to(device)
            if self._api.has_finite_horizon:
                terminated = terminated | truncated
            # Without a final observation, the value of the one before the step is used, as rsl_rl does.
            final = {name: column.clone() for name, column in self.ready.items() if name != "reward"}
            given = final_observations(extras)
            if given is not None:
                final = self._read_final(given)
            done = terminated | truncated
            following = self._read(observation)
            of_each_env = self._of_each_env(extras)
            if self._wanted.costs:
                nothing = torch.zeros_like(reward)
                costs = [of_each_env.get(name, nothing).to(device) for name in self._wanted.costs]
                final[SPENT] = self.ready[SPENT] + torch.stack(costs, 1)
                following[SPENT] = torch.where(done[:, None], 0, final[SPENT])
            outcome = self._outcome(reward, terminated, final) | {"done": done}
            self._move_on(outcome, following)
            log = extras.get("log") or extras.get("episode") or {}
            means = {str(name).strip("/"): _mean(value) for name, value in log.items()}
            self._extras.append(_Extras(means, of_each_env, given is not None))
        return outcome

    def _of_each_env(self, extras: Mapping[str, Any]) -> Tensors:
        tensors = {name: value for name, value in extras.items() if isinstance(value, Tensor)}
        return {
            name: value.to(torch.float32, copy=True)
            for name, value in tensors.items()
            if value.shape == (self.num_envs,) and name not in ("time_outs", "final_obs", "final_observation")
        }

    def _add_infos(self, extras: list[_Extras], ended: Array, episodes: list[Episode]) -> None:
        everyone = np.ones(self.num_envs, np.bool_)
        steps, slots = np.divmod(ended, self.num_envs)
        for step, own in enumerate(extras):
            columns = to_arrays(own.of_each_env)
            with self._reporting():
                self._wanted.check(columns)
            self._totals.add(columns, everyone)
            places = np.flatnonzero(steps == step)
            log = numbers_in(own.log) if len(places) else {}
            for place in places:
                episodes[place].finals = log | numbers_in(info_of(columns, slots[place], self.num_envs))
                episodes[place].totals = self._totals.take(slots[place])

    def settle(self, outcomes: Arrays) -> tuple[Array, Arrays, list[Episode]]:
        ended, final, episodes = super().settle(outcomes)
        extras = self._extras
        self._extras = []
        steps = (ended // self.num_envs).tolist()
        self._add_infos(extras, ended, episodes)
        for step, terminated in zip(steps, final["terminated"], strict=True):
            if not (terminated or extras[step].has_final_observations or self._has_warned):
                self._has_warned = True
                logger.warning(
                    "The env gives no final observation at a time limit, so values bootstrap from the observation "
                    "before the last step, as in rsl_rl. For the exact value, put it in the extras as 'final_obs'."
                )
        return ended, final, episodes

    def state_dict(self) -> dict[str, Any]:
        return {"clock": self.clock, "lasting": self.lasting_state()}

    def load_state_dict(self, state: Mapping[str, Any]) -> StepResult:
        self.clock = state["clock"]
        report_unsaved(self.num_envs)
        restarted = self.start_anew(Kept(state["lasting"]), self.clock)
        return restarted._replace(lost=(self._first_env + self._slots).tolist())

    def _reset_all(self, clock: int) -> StepResult:
        with self._reporting():
            first = self._read(self._api.start(derive_seed(self._seed, clock)))
        for name, tensor in first.items():
            self.ready[name].copy_(tensor)
        return self.start()


def _mean(value: Any) -> Any:
    return value.float().mean() if isinstance(value, Tensor) else value
