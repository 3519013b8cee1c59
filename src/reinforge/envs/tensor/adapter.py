"""The adapter for a `TensorEnv`. It holds the state of all envs in tensors, and resets those that finish."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from reinforge.capture import Noise
from reinforge.capture.named import Tensors
from reinforge.core.contract import AgentSpec, ObservationReader, SpaceViolation
from reinforge.core.errors import CheckpointError, EnvError
from reinforge.core.spaces import Array, Arrays, nest
from reinforge.envs.adapter import (
    ONLY_AGENT,
    Adapter,
    Episode,
    NewAgent,
    Rows,
    StepResult,
    env_error,
    set_attributes,
)
from reinforge.envs.tensor.checks import (
    attributes_of,
    batch_of,
    check_definition,
    flags_of,
    read_observation,
    read_state,
    torch_dtype,
)
from reinforge.envs.tensor.env import TensorEnv

FINAL = "final/"


def where_rows(condition: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    return torch.where(condition.reshape(-1, *[1] * (other.ndim - 1)), chosen, other)


def _arrays(tensors: Tensors) -> Arrays:
    return {name: it.numpy(force=True).copy() for name, it in tensors.items()}


def _final_rows(outcomes: Arrays, ended: Array) -> Arrays:
    return {name.removeprefix(FINAL): it[ended] for name, it in outcomes.items() if name.startswith(FINAL)}


class TensorEnvs(Adapter):
    """Training captures `advance` together with the policy. Evaluation calls `step`, which runs it eagerly."""

    steps_itself = True

    def __init__(self, env: TensorEnv, num_envs: int, seed: int, first_env: int, max_steps: int | None) -> None:
        check_definition(env)
        self.env, self.num_envs, self._first_env, self._limit = env, num_envs, first_env, max_steps
        self._spec = AgentSpec.discover(env.observation_space, env.action_space, in_info=False, has_method=False)
        self.readers, self.agents = [ObservationReader(self._spec)], {ONLY_AGENT: 0}
        self.clock = 0
        """The number of steps that each env has taken."""
        self.rollout_step = torch.zeros(1, dtype=torch.int64)
        """The place in the rollout that is being collected. Its steps are added to `clock` when it ends."""
        self.revision = 0
        """Counts the changes to the env's attributes, after which a recording of `advance` is out of date."""
        self._slots, self._noise = np.arange(num_envs), Noise(seed)
        with self._reporting(), torch.no_grad():
            state = read_state("initial_state", env.initial_state(num_envs, self._noise), num_envs, None)
            # An env may give one tensor under two names, or an expanded one, and each must be written in place.
            self._state = {name: it.clone(memory_format=torch.contiguous_format) for name, it in state.items()}
            self.ready = self._observe(self._state) | {"reward": torch.zeros(num_envs)}
            """The columns of the rows that wait for an action. They are changed in place."""
        self._episode = {"length": torch.zeros(num_envs, dtype=torch.int64), "return": torch.zeros(num_envs).double()}

    def to(self, device: torch.device) -> None:
        """Moves the state, and the tensors and modules that the env holds."""
        for tensors in (self._state, self.ready, self._episode):
            tensors.update({name: it.to(device) for name, it in tensors.items()})
        for name, value in attributes_of(self.env).items():
            if isinstance(value, Tensor | nn.Module) and device.type != "cpu":
                setattr(self.env, name, value.to(device))
        self._noise.to(device)
        self.rollout_step = self.rollout_step.to(device)

    def failure(self, error: Exception) -> EnvError:
        """Returns the error to raise for a failure of the whole batch at the current step."""
        return env_error(error, None, self.clock + int(self.rollout_step))

    @contextmanager
    def _reporting(self, first_step: int | None = None, rows: Array | None = None) -> Iterator[None]:
        """Names the env and step of a fault. Rows count on from `first_step`, and `rows` maps a selection to them."""
        try:
            yield
        except Exception as error:
            if (row := error.row if isinstance(error, SpaceViolation) else None) is None:
                raise self.failure(error) from (None if isinstance(error, SpaceViolation) else error)
            step, slot = divmod(row if rows is None else int(rows[row]), self.num_envs)
            raise env_error(error, self._first_env + slot, (first_step or 0) + step) from None

    def _observe(self, state: Tensors) -> Tensors:
        # It gets copies, so that scaling an observation in place does not change the state.
        observation = self.env.observe({name: it.clone() for name, it in state.items()})
        return read_observation(observation, self._spec, self.num_envs)

    @torch.no_grad()
    def advance(self, actions: Sequence[Tensor]) -> Tensors:
        """Steps every env in place, and returns the outcome with the observation before any reset, as `final/...`."""
        count, leaves = self.num_envs, self._spec.action_leaves
        by_leaf = {it.name: action.to(torch_dtype(it.dtype)) for it, action in zip(leaves, actions, strict=True)}
        with self._reporting():
            action = nest(self._spec.action_space, "action", by_leaf.__getitem__)
            result = self.env.transition(dict(self._state), action, self._noise)
            if not isinstance(result, tuple | list) or len(result) != 3:
                raise SpaceViolation(f"transition should return (state, reward, terminated), not {result!r:.60}")
            state = read_state("transition", result[0], count, self._state)
            reward, terminated = batch_of("reward", result[1], (count,)), flags_of("terminated", result[2], (count,))
            # They may be views of the state, which is about to be overwritten.
            outcome = {"reward": reward.to(torch.float32, copy=True), "terminated": terminated.clone()}
            outcome |= {"length": self._episode["length"] + 1, "return": self._episode["return"] + reward}
            outcome |= {FINAL + name: it for name, it in self._observe(state).items()}
            limit = min(filter(None, (self.env.max_steps, self._limit)), default=None)
            done = outcome["done"] = (
                outcome["terminated"] | (outcome["length"] >= limit) if limit else terminated.clone()
            )

            # Every env gets a fresh state, used or not, since a recording cannot depend on which envs have finished.
            fresh = read_state("initial_state", self.env.initial_state(count, self._noise), count, self._state)
            state = {name: where_rows(done, fresh[name], it) for name, it in state.items()}
            ready = self._observe(state) | {"reward": torch.where(done, 0, outcome["reward"])}
        episode = {name: torch.where(done, 0, outcome[name]) for name in self._episode}
        for held, values in ((self._state, state), (self.ready, ready), (self._episode, episode)):
            for name, tensor in held.items():
                tensor.copy_(values[name])
        return outcome

    def _check_rows(self, rows: Arrays, first_step: int) -> None:
        with self._reporting(first_step):
            self.readers[0].check(rows)

    def _check_outcomes(self, outcomes: Arrays, first_step: int) -> None:
        with self._reporting(first_step):
            if not (is_finite := np.isfinite(outcomes["reward"])).all():
                row = int(is_finite.argmin())
                raise SpaceViolation(f"reward is {outcomes['reward'][row]}", row)
        ended = np.flatnonzero(outcomes["done"])
        with self._reporting(first_step, ended):
            self.readers[0].check(_final_rows(outcomes, ended), final=True)

    def check(self, rows: Arrays, outcomes: Arrays) -> None:
        """Checks the values in a rollout's rows and their outcomes, which are in order of step and then env."""
        try:
            self._check_rows(rows, self.clock)
            self._check_outcomes(outcomes, self.clock + 1)
        except EnvError:
            # One fault leads to others, so the steps are checked again in order, to name the first.
            for step, start in enumerate(range(0, len(outcomes["done"]), self.num_envs), self.clock):
                part = slice(start, start + self.num_envs)
                self._check_rows({name: it[part] for name, it in rows.items()}, step)
                self._check_outcomes({name: it[part] for name, it in outcomes.items()}, step + 1)
            raise

    def settle(self, outcomes: Arrays) -> tuple[Array, Arrays, list[Episode]]:
        """Counts the outcomes of some steps, which are in order of step and then env.

        It returns the places at which episodes ended, their final rows and the episodes.
        """
        ended = np.flatnonzero(outcomes["done"])
        self.clock += len(outcomes["done"]) // self.num_envs
        final = _final_rows(outcomes, ended) | {name: outcomes[name][ended] for name in ("reward", "terminated")}
        figures = (it.tolist() for it in (ended % self.num_envs, outcomes["length"][ended], outcomes["return"][ended]))
        episodes = [
            Episode(self._first_env + slot, length, {ONLY_AGENT: earned})
            for slot, length, earned in zip(*figures, strict=True)
        ]
        return ended, final, episodes

    def ready_rows(self) -> Rows:
        self._check_rows(columns := _arrays(self.ready), self.clock)
        return Rows(self._slots, columns)

    def _new_agents(self, slots: Array) -> list[NewAgent]:
        return [NewAgent(slot, self._first_env + slot, ONLY_AGENT, 0) for slot in slots.tolist()]

    def start(self) -> StepResult:
        return StepResult([self.ready_rows()], joined=self._new_agents(self._slots))

    def step(self, actions: Sequence[Sequence[Array]]) -> StepResult:
        outcomes = _arrays(self.advance([torch.tensor(it) for it in actions[0]]))
        self._check_outcomes(outcomes, self.clock + 1)
        ended, final, episodes = self.settle(outcomes)
        finished = [(0, Rows(ended, final))] if len(ended) else []
        return StepResult([self.ready_rows()], self.num_envs, finished, episodes, self._new_agents(ended))

    def configure(self, attributes: Mapping[str, Any]) -> None:
        set_attributes(self.env, attributes)
        check_definition(self.env)
        self.revision += 1

    def _tensors(self) -> dict[str, Tensors]:
        return {"state": self._state, "ready": self.ready, "episode": self._episode, "noise": self._noise.state_dict()}

    def state_dict(self) -> dict[str, Any]:
        return {"clock": self.clock} | {part: _arrays(tensors) for part, tensors in self._tensors().items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> StepResult:
        self.clock = state["clock"]
        for part, tensors in self._tensors().items():
            stored, own = ({name: tuple(it.shape) for name, it in each.items()} for each in (state[part], tensors))
            if stored != own:
                raise CheckpointError(f"the env's {part} had the shapes {stored}, and now has {own}.")
            for name, tensor in tensors.items():
                tensor.copy_(torch.tensor(state[part][name]))
        return StepResult([self.ready_rows()])

    def close(self) -> None:
        getattr(self.env, "close", lambda: None)()
