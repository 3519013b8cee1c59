"""What the adapters share whose env steps a whole batch on tensors, with one agent in each env."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from reinforge.capture.named import Tensors, to_arrays
from reinforge.core.errors import EnvError, SettingsError
from reinforge.envs.adapter import Adapter, Rows, StepResult, only_agents
from reinforge.envs.attributes import set_attributes
from reinforge.envs.episodes import Episode
from reinforge.envs.errors import env_error
from reinforge.envs.info import ONLY_AGENT, EnvInfo
from reinforge.envs.layers import close_env
from reinforge.envs.tensor.checks import torch_dtype
from reinforge.spaces import AgentSpec, ObservationReader, SpaceViolation
from reinforge.spaces.leaves import Array, Arrays, nest
from reinforge.spaces.values import check_rewards

FINAL = "final/"


def where_rows(condition: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    """Returns the rows of `chosen` where `condition` [rows] is true, and else those of `other` [rows, ...]."""
    return torch.where(condition.reshape(-1, *[1] * (other.ndim - 1)), chosen, other)


def _final_rows(outcomes: Arrays, ended: Array) -> Arrays:
    final = {name.removeprefix(FINAL): column[ended] for name, column in outcomes.items() if name.startswith(FINAL)}
    return final | {name: outcomes[name][ended] for name in ("reward", "terminated")}


class TensorBatch(Adapter):
    """The base class of adapters for one batch of single-agent envs on tensors.

    Training calls `advance`, and checks the values once for each rollout. Evaluation calls `step`.
    """

    is_pure: ClassVar[bool]
    """Whether `advance` is a function of tensors alone, which can be captured together with the policy."""
    ready: Tensors
    """The columns of the rows that wait for an action. They are changed in place."""

    def __init__(self, env: Any, spec: AgentSpec, num_envs: int, first_env: int) -> None:
        whole = next((leaf.whole for leaf in spec.observation_leaves if leaf.whole), None)
        if whole:
            raise SettingsError(f"env: on tensors, {whole.name} needs a fixed shape. Pad it, and set network.sets.")
        self.env = env
        self._spec = spec
        self._first_env = first_env
        self.readers = [ObservationReader(spec)]
        self.info = EnvInfo(num_envs, [spec], steps_itself=True, unrolls_on="tensors")
        self.clock = 0
        """The number of steps that each env has taken."""
        self.rollout_step = torch.zeros(1, dtype=torch.int64)
        """The place in the rollout that is being collected. Its steps are added to `clock` when it ends."""
        self.revision = 0
        """Counts the changes to the env's attributes, after which a recording of `advance` is out of date."""
        self._slots = np.arange(num_envs)
        self._episode = {"length": torch.zeros(num_envs, dtype=torch.int64), "return": torch.zeros(num_envs).double()}

    def to(self, device: torch.device) -> None:
        """Moves the adapter's tensors to the policy's device."""
        for tensors in (self.ready, self._episode):
            tensors.update({name: tensor.to(device) for name, tensor in tensors.items()})
        self.rollout_step = self.rollout_step.to(device)

    def failure(self, error: Exception) -> EnvError:
        """Returns the error to raise for a failure of the whole batch at the current step."""
        return env_error(error, "the tensor env", self.clock + int(self.rollout_step))

    @contextmanager
    def _reporting(self, first_step: int = 0, rows: Array | None = None) -> Iterator[None]:
        """Names the env and step of a fault. Rows count on from `first_step`, and `rows` maps a selection to them."""
        try:
            yield
        except Exception as error:
            if not isinstance(error, SpaceViolation):
                raise self.failure(error) from error
            if error.row is None:
                raise self.failure(error) from None
            row = error.row if rows is None else int(rows[error.row])
            step, slot = divmod(row, self.num_envs)
            raise env_error(error, self._first_env + slot, first_step + step) from None

    @abstractmethod
    def advance(self, actions: Sequence[Tensor]) -> Tensors:
        """Steps every env in place, and returns the outcome with the observation before any reset, as `final/...`."""

    def _nested(self, actions: Sequence[Tensor]) -> Any:
        leaves = self._spec.action_leaves
        by_leaf = {leaf.name: action.to(torch_dtype(leaf.dtype)) for leaf, action in zip(leaves, actions, strict=True)}
        return nest(self._spec.action_space, "action", by_leaf.__getitem__)

    def _outcome(self, reward: Tensor, terminated: Tensor, final: Tensors) -> Tensors:
        """Returns a step's outcome without `done`. It holds copies, since the env may overwrite what it gave."""
        outcome = {"reward": reward.to(torch.float32, copy=True), "terminated": terminated.clone()}
        outcome |= {"length": self._episode["length"] + 1, "return": self._episode["return"] + reward}
        return outcome | {FINAL + name: column for name, column in final.items()}

    def _move_on(self, outcome: Tensors, observation: Tensors) -> None:
        """Makes the observation the one that waits for an action, and restarts the counts of episodes that ended."""
        carried = {name: torch.where(outcome["done"], 0, outcome[name]) for name in ("reward", *self._episode)}
        for name, tensor in (self.ready | self._episode).items():
            tensor.copy_(carried[name] if name in carried else observation[name])

    def _check_rows(self, rows: Arrays, first_step: int) -> None:
        with self._reporting(first_step):
            self.readers[0].check(rows)

    def _check_outcomes(self, outcomes: Arrays, first_step: int) -> None:
        with self._reporting(first_step):
            check_rewards(outcomes["reward"])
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
                self._check_rows({name: column[part] for name, column in rows.items()}, step)
                self._check_outcomes({name: column[part] for name, column in outcomes.items()}, step + 1)
            raise

    def settle(self, outcomes: Arrays) -> tuple[Array, Arrays, list[Episode]]:
        """Counts the outcomes of some steps, which are in order of step and then env.

        It returns the places at which episodes ended, their final rows and the episodes.
        """
        ended = np.flatnonzero(outcomes["done"])
        self.clock += len(outcomes["done"]) // self.num_envs
        final = _final_rows(outcomes, ended)
        # This makes the observations after terminations fit their space.
        self.readers[0].check(final, final=True)
        slots = (ended % self.num_envs).tolist()
        lengths = outcomes["length"][ended].tolist()
        returns = outcomes["return"][ended].tolist()
        episodes = [
            Episode(self._first_env + slot, length, {ONLY_AGENT: earned})
            for slot, length, earned in zip(slots, lengths, returns, strict=True)
        ]
        return ended, final, episodes

    def ready_rows(self) -> Rows:
        """Returns a checked copy of the rows that wait for an action."""
        columns = to_arrays(self.ready)
        self._check_rows(columns, self.clock)
        return Rows(self._slots, columns)

    def start(self) -> StepResult:
        return StepResult([self.ready_rows()], joined=only_agents(self._slots, self._first_env))

    def step(self, actions: Sequence[Sequence[Array]]) -> StepResult:
        device = self.rollout_step.device
        outcomes = to_arrays(self.advance([torch.tensor(leaf, device=device) for leaf in actions[0]]))
        self._check_outcomes(outcomes, self.clock + 1)
        ended, final, episodes = self.settle(outcomes)
        finished = [(0, Rows(ended, final))] if len(ended) else []
        return StepResult([self.ready_rows()], self.num_envs, finished, episodes, only_agents(ended, self._first_env))

    def _configure(self, attributes: Mapping[str, Any]) -> None:
        set_attributes(self.env, attributes)

    def close(self) -> None:
        close_env(self.env)
