"""Collects from envs on tensors. The rows stay on the policy's device until the rollout ends."""

from typing import Any

import torch

from reinforge.capture import CapturedFunction, Engine, default_device
from reinforge.capture.graphs import EagerRun
from reinforge.capture.named import Tensors, engine_of
from reinforge.collect.runner import ENV, PolicyRouter
from reinforge.collect.single_agent import SingleAgentRunner
from reinforge.envs.tensor.batch import TensorBatch, where_rows
from reinforge.envs.tensor.checks import attribute_checksums
from reinforge.spaces import SpaceViolation
from reinforge.spaces.leaves import Arrays

_SEEN, _ACTED, _OUTCOME, _NEXT = "seen/", "acted/", "outcome/", "next/"


def _under(prefix: str, columns: Arrays) -> Arrays:
    return {name.removeprefix(prefix): it for name, it in columns.items() if name.startswith(prefix)}


class TensorRunner(SingleAgentRunner):
    """Gives the same rollouts as `Runner`, but repeats one captured step natively, with no Python in between.

    Each step acts, advances the envs, and writes its rows into tensors [steps, envs]. Trajectories and episodes are
    then worked out for the whole rollout at once.
    """

    env: TensorBatch

    def __init__(self, env: TensorBatch, router: PolicyRouter, engine: Engine, first_trajectory: int = 0) -> None:
        super().__init__(env, router, first_trajectory)
        player, self._device = self._player, self._player.policy.device
        env.to(self._device)
        self._initial = {name: it.to(self._device) for name, it in player.acting.initial_state.items()}
        self._state = {name: it.new_zeros((env.num_envs, *it.shape)) for name, it in self._initial.items()}
        self._env_indices = torch.tensor(self._slots[:, ENV], device=self._device)
        self._time = env.rollout_step
        self._history: Tensors = {}
        self._length, self._revision = 0, env.revision
        self._actions = [f"env/{name}" for name in player.policy.head.by_leaf]
        self._function = CapturedFunction(
            self._captured_step, name="acting in the env", engine=engine, device=self._device, reads=self._reads
        )

    def _reads(self) -> list[Any]:
        return [self._player.policy, self._player.acting.exploration, self.env.env]

    @property
    def engine(self) -> str:
        return engine_of([self._function, self._player])

    def _act_in_place(self) -> Tensors:
        """Acts, records the rows, moves the agents' state on, and returns all outputs."""
        outputs = self._player.acting(self.env.ready | self._state | {"world": self._env_indices})
        acted = self._state | outputs
        self._write(_SEEN, self.env.ready)
        self._write(_ACTED, {name: acted[name] for name in self._player.recorded_columns if name in acted})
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
        with default_device(self._device):
            outputs = self._act_in_place()
            self._step_env([outputs[name] for name in self._actions])
        return []

    def _write(self, prefix: str, columns: Tensors) -> None:
        for name, values in columns.items():
            if prefix + name not in self._history:
                self._history[prefix + name] = values.new_zeros((self._length, *values.shape))
            self._history[prefix + name].index_put_((self._time,), values)

    def _allocate(self, length: int) -> None:
        """Makes the tensors for a rollout. One eager step shows their shapes, and is then undone."""
        is_first = not self._length
        self._length, self._revision, self._history = length, self.env.revision, {}
        self._batch_size = length * self.env.num_envs
        self._function.forget()
        EagerRun(self._captured_step, [], self._device).undo()
        if is_first:
            self._refuse_hidden_state()

    def _refuse_hidden_state(self) -> None:
        """Raises if a step changes an attribute of the env. This is a second step: the first may fill a cache."""
        before = attribute_checksums(self.env.env)
        step = EagerRun(self._captured_step, [], self._device)
        changed = [name for name, it in attribute_checksums(self.env.env).items() if it != before.get(name)]
        step.undo()
        if changed:
            cause = (
                f"a step changes the attribute '{changed[0]}', which is neither reset with an episode nor saved. Keep "
                "what changes in the state, take random numbers from `noise`, and call eval() on modules"
            )
            raise self.env.failure(SpaceViolation(cause))

    def _take_steps(self, count: int) -> None:
        self._function.repeat(count)

    def _run(self, length: int) -> Arrays:
        """Takes the steps, and returns all that they wrote, in order of step and then env."""
        if (length, self.env.revision) != (self._length, self._revision):
            self._allocate(length)
        for name, values in self._state.items():
            values.copy_(torch.from_numpy(self._player.state[name][: len(values)]))
        try:
            self._take_steps(length)
        except IndexError as error:
            raise self.env.failure(error) from error
        for name, values in self._state.items():
            self._player.state[name][: len(values)] = values.numpy(force=True)
        return {name: it.flatten(0, 1).numpy(force=True) for name, it in self._history.items()}

    def _advance(self, most: int) -> tuple[int, int]:
        written = self._run(most)
        seen, outcomes = _under(_SEEN, written), _under(_OUTCOME, written)
        self.env.check(seen, outcomes)
        ended, final, episodes = self.env.settle(outcomes)
        final |= {name: it[ended] for name, it in _under(_NEXT, written).items()}
        self._ready = [ready := self.env.ready_rows()]
        self._record(ready.slot, seen | _under(_ACTED, written), [(ended, final)] if len(ended) else [], episodes)
        return most, most * self.env.num_envs


class StatefulRunner(TensorRunner):
    """Captures only the acting, since the env keeps its own state and must really run at each step."""

    def _reads(self) -> list[Any]:
        return [self._player.policy, self._player.acting.exploration]

    @torch.no_grad()
    def _captured_step(self) -> list[torch.Tensor]:
        with default_device(self._device):
            outputs = self._act_in_place()
            self._write("", {name: outputs[name] for name in self._actions})
        return []

    def _refuse_hidden_state(self) -> None:
        pass

    def _take_steps(self, count: int) -> None:
        for step in range(count):
            self._function()
            self._step_env([self._history[name][step] for name in self._actions])
