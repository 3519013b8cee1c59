"""The stepper of a `NetworkPolicy`, which runs the same acting function as training does."""

import copy
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from reinforge.capture import Noise
from reinforge.capture.named import power_of_two
from reinforge.core.errors import InputError
from reinforge.policy.decision import decision_of
from reinforge.policy.deployed_step import NOISE, DeployedStep, StepKind, deployed_step
from reinforge.policy.forms import Form
from reinforge.policy.network import PolicyNetwork
from reinforge.policy.networks.team import PRESENT
from reinforge.policy.resizing import set_sizes
from reinforge.policy.stepper import Observed, Stepped, Stepper
from reinforge.policy.temperature import TEMPERATURE, refuse_without_probabilities
from reinforge.policy.values import CRITIC_MEMORY
from reinforge.spaces import SpaceViolation
from reinforge.spaces.leaves import Array, Arrays, concatenate

_HAS_ACTED = "has_acted"


class _Context(NamedTuple):
    step: DeployedStep
    observation: Any


class NetworkStepper(Stepper):
    """Steps a network. Its state has the memory, the connectors' state, and whether each agent has acted yet."""

    def __init__(self, policy: PolicyNetwork, form: Form, explore: bool, noise: Noise, values: bool = True) -> None:
        self.batch = form.batch
        self._rows = form.batch or 1
        self._form = form
        self._noise = noise.state.numpy(force=True).copy()
        """The state of its random numbers. It is changed in place, since steppers at other temperatures share it."""
        self._kind = StepKind(explore, values)
        self._temperature = 1.0
        self._trained = deployed_step(policy, self._kind)
        self._trained_sizes = set_sizes(policy.spec, policy.spec.agent)
        self._leaves = list(policy.head.by_leaf)
        self._is_team = policy.team is not None

        initial = self._trained.initial_state()
        self.needs_state = bool(initial) or policy.connectors.reads_reward
        self._remembered = list(initial)
        self._initial = {name: np.repeat(value[None], self._rows, 0) for name, value in initial.items()}
        self._initial[_HAS_ACTED] = np.zeros(self._rows, np.bool_)
        # An agent's own rows of an array. A single agent's state has no axis for them.
        self._own_rows = ... if self.batch else (0, ...)
        self._has_acted = np.ones(self._rows, np.bool_)[self._own_rows]

    def at_temperature(self, temperature: float) -> Stepper:
        policy = self._trained.policy
        refuse_without_probabilities(policy.head, self._is_team)
        other = copy.copy(self)
        other._kind = self._kind._replace(explore=True, tempered=True)
        other._temperature = temperature
        other._trained = deployed_step(policy, other._kind)
        return other

    def _with_rows(self, state: Arrays) -> Arrays:
        if self.batch:
            return state
        return {name: values[None] for name, values in state.items()}

    def _without_rows(self, state: Arrays) -> Arrays:
        return {name: values[self._own_rows] for name, values in state.items()}

    def initial_state(self) -> Arrays:
        return self._without_rows(self._initial)

    def restarted(self, state: Arrays, chosen: Array) -> Arrays:
        restarted = {name: values.copy() for name, values in self._with_rows(state).items()}
        for name, values in restarted.items():
            values[chosen] = self._initial[name][chosen]
        return self._without_rows(restarted)

    def checked_state(self, given: Mapping[str, Any]) -> Arrays:
        initial = self.initial_state()
        if CRITIC_MEMORY in initial and CRITIC_MEMORY not in given:
            # A state without the critic's memory is enough to act on. Values are then None until the next reset.
            given = {**given, CRITIC_MEMORY: np.full_like(initial[CRITIC_MEMORY], np.nan)}
        shapes = {name: np.shape(values) for name, values in given.items()}
        wanted = {name: values.shape for name, values in initial.items()}
        if shapes != wanted:
            raise InputError(f"the state has the shapes {shapes}, but this actor's has {wanted}.")
        return {name: np.array(given[name], values.dtype) for name, values in initial.items()}

    def act(self, state: Arrays, observation: Any, reward: Any, info: Any) -> tuple[Any, Arrays]:
        # This is `read` and `step` without the objects in between, which would take a third of the time.
        step, inputs = self._inputs(state, observation, reward, info)
        outputs = self._run(step, inputs, self._rows)
        return self._action_and_state(step, inputs, outputs, observation)

    def read(self, state: Arrays, observation: Any, reward: Any, info: Any) -> Observed:
        step, inputs = self._inputs(state, observation, reward, info)
        return Observed(inputs, state, _Context(step, observation))

    def _inputs(self, state: Arrays, observation: Any, reward: Any, info: Any) -> tuple[DeployedStep, Arrays]:
        """Returns the step that suits the observation, and its checked inputs with the state, as [agents, ...]."""
        try:
            step = self._step_for(observation, reward, info) if self._trained_sizes else self._trained
            inputs = self._form.read(step.reader, observation, reward, info, state[_HAS_ACTED])
        except SpaceViolation as error:
            message = str(error)
            if error.row is not None:
                message = f"row {error.row}: {message}"
            if not message.endswith("?"):
                message += "."
            raise InputError(message) from None
        for name in self._remembered:
            inputs[name] = state[name] if self.batch else state[name][None]
        if self._kind.tempered:
            inputs[TEMPERATURE] = np.full(self._rows, self._temperature, np.float32)
        return step, inputs

    def _step_for(self, observation: Any, reward: Any, info: Any) -> DeployedStep:
        """Returns the step for the sizes of this observation's sets, which need not be those of training."""
        sizes = self._form.sizes(self._trained.policy.spec, observation, reward, info)
        if sizes == self._trained_sizes:
            return self._trained
        return self._trained.at_sizes(sizes)

    def step(self, observed: Sequence[Observed], explain: bool = False) -> list[Stepped]:
        by_size: dict[DeployedStep, list[int]] = {}
        for place, own in enumerate(observed):
            by_size.setdefault(own.context.step, []).append(place)
        answers: dict[int, Stepped] = {}
        for step, places in by_size.items():
            together = self._step_together(step, [observed[place] for place in places], explain)
            answers |= zip(places, together, strict=True)
        return [answers[place] for place in range(len(observed))]

    def _step_together(self, step: DeployedStep, observed: list[Observed], explain: bool) -> list[Stepped]:
        blocks = [own.columns for own in observed]
        # Each batch size is recorded by itself, so a server's batches are padded to a few.
        blocks += blocks[-1:] * (power_of_two(len(blocks)) - len(blocks))
        outputs = self._run(step.explaining() if explain else step, concatenate(blocks), len(blocks) * self._rows)
        reward_unit = float(step.policy.reward_unit) if explain else 1.0
        answers = []
        for place, own in enumerate(observed):
            observation = own.context.observation
            rows = slice(place * self._rows, (place + 1) * self._rows)
            own_outputs = {name: values[rows] for name, values in outputs.items()}
            action, state = self._action_and_state(step, own.columns, own_outputs, observation)
            leaves = {name: own_outputs[name] for name in self._leaves}
            decision = None
            if explain:
                in_form = partial(self._form.numbers, observation=observation)
                decision = decision_of(action, own_outputs, reward_unit, in_form)
            answers.append(Stepped(action, state, leaves, decision))
        return answers

    def _run(self, step: DeployedStep, inputs: Arrays, rows: int) -> Arrays:
        """Runs the step with this stepper's own random numbers."""
        if not self._kind.explore:
            return step.run(inputs, rows)
        outputs = step.run(inputs | {NOISE: self._noise}, rows)
        self._noise[:] = outputs.pop(NOISE)
        return outputs

    def _action_and_state(
        self, step: DeployedStep, inputs: Arrays, outputs: Arrays, observation: Any
    ) -> tuple[Any, Arrays]:
        """Returns the env's action and the next state, given the inputs and outputs of one step."""
        state = {}
        for name in self._remembered:
            state[name] = outputs[name][self._own_rows]
        state[_HAS_ACTED] = self._has_acted
        if self._is_team:
            # An agent that comes back starts a new trajectory, as it does in training.
            state = self.restarted(state, ~inputs[PRESENT])
        leaves = list(map(outputs.__getitem__, self._leaves))
        return self._form.action(step.reader.agent, step.writer, leaves, observation), state
