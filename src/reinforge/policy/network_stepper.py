"""The stepper of a `NetworkPolicy`, which runs the same acting function as training does."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from reinforge.capture import Noise
from reinforge.capture.named import Tensors, to_arrays
from reinforge.core.errors import CheckpointError, InputError
from reinforge.policy.acting import Acting
from reinforge.policy.actor_inputs import InputReader
from reinforge.policy.decision import Decision, log_prob_of, probabilities_of, q_values_of
from reinforge.policy.exploration import Greedy, Sample
from reinforge.policy.forms import Form
from reinforge.policy.network import PolicyNetwork
from reinforge.policy.networks.joint import JointDistribution
from reinforge.policy.networks.team import PRESENT
from reinforge.policy.resizing import at_sizes, set_sizes
from reinforge.policy.stepper import Observed, Stepped, Stepper
from reinforge.policy.values import CRITIC_MEMORY, ValueFunction
from reinforge.spaces import ActionWriter, SpaceViolation
from reinforge.spaces.leaves import Array, Arrays, concatenate
from reinforge.spaces.ragged import all_padded

_HAS_ACTED = "has_acted"
_SIZES_KEPT = 32


class _Sized:
    """The policy for one size of each of its sets, with all that acts by it."""

    def __init__(self, policy: PolicyNetwork, explore: bool, noise: Noise) -> None:
        self.policy = policy
        self.acting = Acting(policy, Sample() if explore else Greedy(), noise)
        self.reader = InputReader(policy.spec, policy.connectors.reads_reward)
        self.writer = ActionWriter(policy.spec.agent)


class _Context(NamedTuple):
    sized: _Sized
    names: list[Any]


class _Reasons(NamedTuple):
    """The numbers of a `Decision`, each as [rows, ...]."""

    log_prob: Array
    probabilities: Arrays
    q_values: Arrays
    value: Array | None


class NetworkStepper(Stepper):
    """Steps a network. Its state has the memory, the connectors' state, and whether each agent has acted yet."""

    def __init__(self, policy: PolicyNetwork, form: Form, explore: bool, noise: Noise, values: bool = True) -> None:
        self.batch = form.batch
        self._rows = form.batch or 1
        self._form = form
        self._explore = explore
        self._trained = _Sized(policy, explore, noise)
        self._trained_sizes = set_sizes(policy.spec, policy.spec.agent)
        self._at_sizes = lru_cache(_SIZES_KEPT)(lambda sizes: _Sized(at_sizes(policy, dict(sizes)), explore, noise))

        self._has_critic = values and policy.deployed_critic is not None and not policy.spec.critic_spaces
        self._critic: ValueFunction | None = None
        # A critic with memory must see every step. Any other is built only when a value is asked for.
        if policy.spec.network.for_critic().memory is not None:
            self._build_critic(policy)

        initial = to_arrays(self._trained.acting.initial_state)
        if self._critic is not None:
            initial |= to_arrays(self._critic.initial_state())
        self.needs_state = bool(initial) or policy.connectors.reads_reward
        self._initial = {name: np.repeat(value[None], self._rows, 0) for name, value in initial.items()}
        self._initial[_HAS_ACTED] = np.zeros(self._rows, np.bool_)

    def _build_critic(self, policy: PolicyNetwork) -> None:
        if self._has_critic and self._critic is None:
            try:
                self._critic = ValueFunction(policy)
            except CheckpointError:  # Only the critic needs code that is not trusted, so the actor can do without it.
                self._has_critic = False

    def _with_rows(self, state: Arrays) -> Arrays:
        if self.batch:
            return state
        return {name: values[None] for name, values in state.items()}

    def _without_rows(self, state: Arrays) -> Arrays:
        if self.batch:
            return state
        return {name: values[0, ...] for name, values in state.items()}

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

    def read(self, state: Arrays, observation: Any, reward: Any, info: Any) -> Observed:
        state = self._with_rows(state)
        try:
            sized = self._sized_for(observation, reward, info)
            columns = self._form.read(sized.reader, observation, reward, info, state[_HAS_ACTED])
        except SpaceViolation as error:
            message = str(error)
            if error.row is not None:
                message = f"row {error.row}: {message}"
            if not message.endswith("?"):
                message += "."
            raise InputError(message) from None
        return Observed(columns, state, _Context(sized, self._form.names(observation)))

    def _sized_for(self, observation: Any, reward: Any, info: Any) -> _Sized:
        """Returns the policy for the sizes of this observation's sets, which need not be those of training."""
        if not self._trained_sizes:
            return self._trained
        sizes = self._form.sizes(self._trained.policy.spec, observation, reward, info)
        if sizes == self._trained_sizes:
            return self._trained
        return self._at_sizes(tuple(sizes.items()))

    def step(self, observed: Sequence[Observed], explain: bool = False) -> list[Stepped]:
        by_size: dict[_Sized, list[int]] = {}
        for place, own in enumerate(observed):
            by_size.setdefault(own.context.sized, []).append(place)
        answers: dict[int, Stepped] = {}
        for sized, places in by_size.items():
            together = self._step_together(sized, [observed[place] for place in places], explain)
            answers |= zip(places, together, strict=True)
        return [answers[place] for place in range(len(observed))]

    def _step_together(self, sized: _Sized, observed: list[Observed], explain: bool) -> list[Stepped]:
        policy = sized.policy
        if len(observed) == 1:
            columns = observed[0].columns
        else:
            columns = concatenate([own.columns for own in observed])
        # Joining also copies the states, which a user's module may change in place.
        arrays = all_padded(columns) | concatenate([own.state for own in observed])
        del arrays[_HAS_ACTED]
        inputs = {name: torch.from_numpy(values).to(policy.device) for name, values in arrays.items()}

        outputs, features, distribution = sized.acting.step(inputs)
        following = {name: outputs[f"next/{name}"] for name in sized.acting.initial_state}
        if explain:
            self._build_critic(policy)
        value = None
        if self._critic is not None and (explain or CRITIC_MEMORY in inputs):
            sequence = {name: tensor[None] for name, tensor in (inputs | outputs).items()}
            value, critic_state = self._critic(sequence, inputs, features, outputs)
            following |= critic_state

        state = to_arrays(following) | {_HAS_ACTED: np.ones(len(features), np.bool_)}
        leaves = {name: outputs[f"env/{name}"].numpy(force=True) for name in policy.head.by_leaf}
        reasons = None
        if explain:
            reasons = self._reasons(policy, distribution, outputs, value)
        return [self._answer(own, place, state, leaves, reasons) for place, own in enumerate(observed)]

    @torch.no_grad()
    def _reasons(
        self, policy: PolicyNetwork, distribution: JointDistribution, action: Tensors, value: Tensor | None
    ) -> _Reasons:
        unit = policy.reward_unit
        q_values = {name: values * unit for name, values in q_values_of(distribution).items()}
        if q_values:
            best = [values.amax(-1).reshape(len(values), -1).sum(1) for values in q_values.values()]
            value = torch.stack(best).sum(0)
        elif value is not None:
            value = value * unit
        distribution = distribution.given(action)
        return _Reasons(
            log_prob_of(distribution, policy.head, action, self._explore).numpy(force=True),
            to_arrays(probabilities_of(distribution)),
            to_arrays(q_values),
            None if value is None else value.numpy(force=True),
        )

    def _answer(
        self, observed: Observed, place: int, state: Arrays, leaves: Arrays, reasons: _Reasons | None
    ) -> Stepped:
        """Takes the rows of one step out of the results for all of them."""
        sized, names = observed.context
        rows = slice(place * self._rows, (place + 1) * self._rows)
        leaves = {name: values[rows] for name, values in leaves.items()}
        action = self._form.action(sized.policy.spec.agent, sized.writer, list(leaves.values()), names)
        state = self._without_rows({name: values[rows] for name, values in state.items()})
        if sized.policy.team:
            # An agent that comes back starts a new trajectory, as it does in training.
            state = self.restarted(state, ~observed.columns[PRESENT])
        if reasons is None:
            return Stepped(action, state, leaves)

        def own(values: Array) -> Any:
            return self._form.numbers(values[rows], names)

        value = None
        if reasons.value is not None and not np.isnan(reasons.value[rows]).any():
            value = own(reasons.value)
        decision = Decision(
            action,
            own(reasons.log_prob),
            {name: own(values) for name, values in reasons.probabilities.items()} or None,
            {name: own(values) for name, values in reasons.q_values.items()} or None,
            value,
        )
        return Stepped(action, state, leaves, decision)
