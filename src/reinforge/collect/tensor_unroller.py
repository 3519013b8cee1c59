"""The fast path for envs on tensors. The rows stay on the policy's device until the rollout ends."""

from typing import Any

import torch

from reinforge.capture import CapturedFunction, DeviceForUsers, Engine
from reinforge.capture.graphs import EagerRun
from reinforge.capture.named import Tensors, engine_of
from reinforge.collect.policy_player import PolicyPlayer
from reinforge.envs import StepResult
from reinforge.envs.tensor.batch import TensorBatch, where_rows
from reinforge.envs.tensor.checks import attribute_checksums
from reinforge.envs.unroll import Segment, Unrolled
from reinforge.spaces import SpaceViolation
from reinforge.spaces.leaves import Arrays

_SEEN = "seen/"
_ACTED = "acted/"
_OUTCOME = "outcome/"
_NEXT = "next/"


def _under(prefix: str, columns: Arrays) -> Arrays:
    return {name.removeprefix(prefix): column for name, column in columns.items() if name.startswith(prefix)}


class TensorUnroller:
    """Repeats one captured step, which acts, advances the envs and writes its rows into tensors [steps, envs].

    With a pure env, no Python runs between the steps. Any other env must really run, so only the acting is captured.
    """

    def __init__(self, env: TensorBatch, player: PolicyPlayer, engine: Engine) -> None:
        self.env = env
        self.player = player
        self._device = player.policy.device
        env.to(self._device)
        self._initial = {name: value.to(self._device) for name, value in player.acting.initial_state.items()}
        self._state = {name: value.new_zeros((env.num_envs, *value.shape)) for name, value in self._initial.items()}
        self._env_indices = torch.zeros(env.num_envs, dtype=torch.int64, device=self._device)
        self._time = env.rollout_step
        self._history: Tensors = {}
        self._length = 0
        self._revision = env.revision
        self._actions = [f"env/{name}" for name in player.policy.head.by_leaf]
        self._on_device = DeviceForUsers(*self._reads())
        self._function = CapturedFunction(
            self._captured_step, name="acting in the env", engine=engine, device=self._device, reads=self._reads
        )

    def _reads(self) -> list[Any]:
        acting = [self.player.policy, self.player.acting.exploration]
        return [*acting, self.env.env] if self.env.is_pure else acting

    @property
    def engine(self) -> str:
        return engine_of([self._function, self.player])

    def _act_in_place(self) -> Tensors:
        """Acts, records the rows, moves the agents' state on, and returns all outputs."""
        outputs = self.player.acting(self.env.ready | self._state | {"world": self._env_indices})
        acted = self._state | outputs
        self._write(_SEEN, self.env.ready)
        self._write(_ACTED, {name: acted[name] for name in self.player.recorded_columns if name in acted})
        following = {name: outputs[_NEXT + name].clone() for name in self._state}
        # A final row needs the state after the episode's last action, which a reset overwrites.
        self._write(_NEXT, following)
        for name, values in following.items():
            self._state[name].copy_(values)
        return outputs

    def _step_env(self, actions: list[torch.Tensor]) -> None:
        outcome = self.env.advance(actions)
        self._write(_OUTCOME, outcome)
        for name, values in self._state.items():
            values.copy_(where_rows(outcome["done"], self._initial[name], values))
        # Capturing a CUDA graph runs a few more steps and then undoes them, so the index must stay in range.
        self._time.copy_(torch.where(self._time + 1 < self._length, self._time + 1, 0))

    @torch.no_grad()
    def _captured_step(self) -> list[torch.Tensor]:
        with self._on_device(self._device):
            outputs = self._act_in_place()
            actions = {name: outputs[name] for name in self._actions}
            if self.env.is_pure:
                self._step_env(list(actions.values()))
            else:
                self._write("", actions)
        return []

    def _write(self, prefix: str, columns: Tensors) -> None:
        for name, values in columns.items():
            if prefix + name not in self._history:
                self._history[prefix + name] = values.new_zeros((self._length, *values.shape))
            self._history[prefix + name].index_put_((self._time,), values)

    def _allocate(self, length: int) -> None:
        """Makes the tensors for a rollout. One eager step shows their shapes, and is then undone."""
        is_first = not self._length
        self._length = length
        self._revision = self.env.revision
        self._history = {}
        self._function.forget()
        EagerRun(self._captured_step, [], self._device).undo()
        if is_first and self.env.is_pure:
            self._refuse_hidden_state()

    def _refuse_hidden_state(self) -> None:
        """Raises if a step changes an attribute of the env. This is a second step: the first may fill a cache."""
        before = attribute_checksums(self.env.env)
        step = EagerRun(self._captured_step, [], self._device)
        changed = [name for name, checksum in attribute_checksums(self.env.env).items() if checksum != before.get(name)]
        step.undo()
        if changed:
            cause = (
                f"a step changes the attribute '{changed[0]}', which is neither reset with an episode nor saved. Keep "
                "what changes in the state, take random numbers from `noise`, and call eval() on modules"
            )
            raise self.env.failure(SpaceViolation(cause))

    def _take_steps(self, count: int) -> None:
        if self.env.is_pure:
            self._function.repeat(count)
            return
        for step in range(count):
            self._function()
            self._step_env([self._history[name][step] for name in self._actions])

    def _run(self, state: Arrays, length: int) -> Arrays:
        """Takes the steps, and returns all that they wrote, in order of step and then env."""
        self._env_indices.copy_(torch.from_numpy(state["world"]))
        if (length, self.env.revision) != (self._length, self._revision):
            self._allocate(length)
        for name, values in self._state.items():
            values.copy_(torch.from_numpy(state[name]))
        try:
            self._take_steps(length)
        except IndexError as error:
            raise self.env.failure(error) from error
        return {name: history.flatten(0, 1).numpy(force=True) for name, history in self._history.items()}

    def unroll(self, ready: Arrays, state: Arrays, most: int) -> Unrolled:
        """Takes exactly `most` steps. The env has the rows that wait as tensors, so `ready` is not needed."""
        written = self._run(state, most)
        seen = _under(_SEEN, written)
        outcomes = _under(_OUTCOME, written)
        self.env.check(seen, outcomes)
        ended, finals, episodes = self.env.settle(outcomes)
        finals |= {name: column[ended] for name, column in _under(_NEXT, written).items()}
        rows = {
            name: column.reshape(most, self.env.num_envs, *column.shape[1:])
            for name, column in (seen | _under(_ACTED, written)).items()
        }
        following = {name: values.numpy(force=True) for name, values in self._state.items()}
        return Unrolled(most, Segment(rows, ended, finals, episodes, following), StepResult([self.env.ready_rows()]))
