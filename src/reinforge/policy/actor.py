"""The actor runs a policy for one agent or a batch of them, one step at a time."""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from reinforge.capture import Noise
from reinforge.capture.named import Tensors
from reinforge.core.errors import CheckpointError, InputError
from reinforge.policy.acting import Acting
from reinforge.policy.actor_inputs import InputReader
from reinforge.policy.base import BasePolicy
from reinforge.policy.decision import Decision, log_prob_of, probabilities_of, q_values_of
from reinforge.policy.exploration import Greedy, Sample
from reinforge.policy.resizing import at_sizes, set_sizes, sizes_shown
from reinforge.policy.values import ValueFunction
from reinforge.spaces import ActionWriter, SpaceViolation
from reinforge.spaces.leaves import Array, Arrays
from reinforge.spaces.named import action_in_words, observation_in_space
from reinforge.spaces.ragged import all_padded

_CRITIC_MEMORY = "critic_memory"
_SIZES_KEPT = 32


@contextmanager
def as_input_error() -> Iterator[None]:
    try:
        yield
    except SpaceViolation as error:
        where = "" if error.row is None else f"row {error.row}: "
        raise InputError(f"{where}{error}{'' if str(error).endswith('?') else '.'}") from None


def check_batch_size(batch: Any) -> None:
    if batch is not None and (isinstance(batch, bool) or not isinstance(batch, int | np.integer) or batch < 1):
        raise InputError(f"batch should be the number of agents, but is {batch!r:.80}.")


def chosen_rows(which: Sequence[int] | Sequence[bool] | int | None, rows: int) -> Array:
    chosen = np.zeros(rows, np.bool_)
    try:
        chosen[slice(None) if which is None else np.asarray(which) if np.size(which) else []] = True
    except IndexError as error:
        raise InputError(f"which should be indices or flags for {rows} agents: {error}.") from None
    if which is not None and np.asarray(which).dtype.kind in "iu" and chosen.sum() < np.size(which):
        raise InputError("which repeats an index. If it has a flag for each agent, give them the dtype bool.")
    return chosen


class Actor:
    """Takes the env's observations and returns its actions. It holds the memory of one agent, or of each in a batch."""

    def __init__(
        self, policy: BasePolicy, explore: bool, seed: int | None, batch: int | None = None, values: bool = True
    ) -> None:
        check_batch_size(batch)
        self._explore, self._batch, self._rows = explore, batch, batch or 1
        self._noise = Noise(secrets.randbits(62) if seed is None else seed).to(policy.device)
        self._trained, self._sizes = policy, set_sizes(policy.spec, policy.spec.agent)
        self._at_sizes = lru_cache(_SIZES_KEPT)(lambda sizes: at_sizes(policy, dict(sizes)))
        self._use(policy)
        self._has_critic = values and bool(policy.critic_weights) and not policy.spec.critic_spaces
        # A critic with memory must see every step. Any other is built only when a value is asked for.
        self._critic: ValueFunction | None = None
        if policy.spec.network.for_critic().memory is not None:
            self._build_critic()
        initial = self._acting.initial_state | (self._critic.initial_state() if self._critic else {})
        self._initial = {name: value.to(policy.device) for name, value in initial.items()}
        self._state = {name: it.expand(self._rows, *it.shape).clone() for name, it in self._initial.items()}
        self._has_acted = np.zeros(self._rows, np.bool_)

    def _use(self, policy: BasePolicy) -> None:
        self._policy, self._writer = policy, ActionWriter(policy.spec.agent)
        self._acting = Acting(policy, Sample() if self._explore else Greedy(), self._noise)
        self._reader = InputReader(policy.spec, policy.connectors.reads_reward)

    def _use_sizes(self, sizes: dict[str, int]) -> None:
        """Lets the policy act on sets of other sizes than it was trained with."""
        policy = self._trained if sizes == self._sizes else self._at_sizes(tuple(sizes.items()))
        if policy is not self._policy:
            self._use(policy)

    def _build_critic(self) -> None:
        if self._has_critic and self._critic is None:
            try:
                self._critic = ValueFunction(self._policy)
            except CheckpointError:  # Only the critic needs code that is not trusted, so the actor can do without it.
                self._has_critic = False

    def reset(self, which: Sequence[int] | Sequence[bool] | int | None = None) -> None:
        """Starts a new episode, in which the memory and the previous action are forgotten.

        For a batch, `which` has the indices of the agents to reset, or a flag for each. Default: all.
        """
        chosen = chosen_rows(which, self._rows)
        self._has_acted = self._has_acted & ~chosen
        for name, values in self._state.items():
            self._state[name] = values.clone()
            self._state[name][torch.tensor(chosen, device=values.device)] = self._initial[name]

    def act(self, observation: Any, reward: Any = None, info: Mapping[str, Any] | None = None) -> Any:
        """Returns the action for this observation. Pass the last step's reward and info if the policy needs them."""
        with as_input_error():
            return self._in_words(self._step(self._read(observation, reward, info), False)[0])

    def decide(self, observation: Any, reward: Any = None, info: Mapping[str, Any] | None = None) -> Decision:
        """Takes the place of `act`, and returns the action with its probabilities and values."""
        with as_input_error():
            outputs, reasons = self._step(self._read(observation, reward, info), True)

        def plain(tensor: torch.Tensor) -> Any:
            array = tensor.numpy(force=True).copy()
            return array if self._batch else array[0] if array.ndim > 1 else float(array[0])

        probabilities, q_values = ({name: plain(it) for name, it in reasons[key].items()} for key in ("choices", "q"))
        value = None if reasons["value"] is None or reasons["value"].isnan().any() else plain(reasons["value"])
        return Decision(
            self._in_words(outputs), plain(reasons["log_prob"]), probabilities or None, q_values or None, value
        )

    def act_in_spaces(self, observation: Any, reward: float | None, info: Mapping[str, Any] | None) -> Any:
        """Works like `act` for one agent, but takes and returns a dataset's words as their indices."""
        columns = self._reader.read(observation, reward, info, self._has_acted)
        return self._each_action(self._step(columns, False)[0])[0]

    def _read(self, observation: Any, reward: Any, info: Any) -> Arrays:
        if self._sizes:
            self._use_sizes(sizes_shown(self._trained.spec, observation, info, bool(self._batch)))
        if self._batch:
            return self._reader.read_batch(observation, reward, info, self._has_acted)
        return self._reader.read(
            observation_in_space(self._policy.spec.agent, observation), reward, info, self._has_acted
        )

    def _step(self, columns: Arrays, explain: bool) -> tuple[Tensors, dict[str, Any]]:
        policy = self._policy
        inputs = {
            name: torch.from_numpy(it).to(policy.device) for name, it in all_padded(columns).items()
        } | self._state
        outputs, features, distribution = self._acting.step(inputs)
        state, value = {name: outputs[f"next/{name}"] for name in self._acting.initial_state}, None
        if explain:
            self._build_critic()
        if self._critic is not None and (explain or _CRITIC_MEMORY in self._state):
            sequence = {name: it[None] for name, it in (inputs | outputs).items()}
            value, following = self._critic(sequence, self._state, features, outputs)
            state |= following
        self._state, self._has_acted = state, np.ones(self._rows, np.bool_)
        if not explain:
            return outputs, {}
        unit = policy.reward_unit
        if q_values := {name: it * unit for name, it in q_values_of(distribution).items()}:
            value = torch.stack([it.amax(-1).reshape(self._rows, -1).sum(1) for it in q_values.values()]).sum(0)
        elif value is not None:
            value = value * unit
        with torch.no_grad():
            distribution = distribution.given(outputs)
            log_prob = log_prob_of(distribution, policy.head, outputs, self._explore)
        return outputs, {"choices": probabilities_of(distribution), "q": q_values, "value": value, "log_prob": log_prob}

    def _leaves(self, outputs: Tensors) -> list[Any]:
        return [outputs[f"env/{it}"].numpy(force=True) for it in self._policy.head.by_leaf]

    def _each_action(self, outputs: Tensors) -> list[Any]:
        return [int(it) if isinstance(it, np.integer) else it for it in self._writer.split(self._leaves(outputs))]

    def _in_words(self, outputs: Tensors) -> Any:
        agent = self._policy.spec.agent
        if self._batch and not (agent.columns and any(it.words for it in agent.columns.action)):
            return self._writer.batch(self._leaves(outputs))
        actions = [action_in_words(agent, it) for it in self._each_action(outputs)]
        return actions if self._batch else actions[0]

    @property
    def state(self) -> Arrays:
        """A copy of all that the actor remembers of the episode. Assign it to continue from there."""
        arrays = {name: it.numpy(force=True) for name, it in self._state.items()} | {"has_acted": self._has_acted}
        return {name: np.array(it if self._batch else it[0]) for name, it in arrays.items()}

    @state.setter
    def state(self, state: Mapping[str, Any]) -> None:
        present = self.state
        if _CRITIC_MEMORY in present and _CRITIC_MEMORY not in state:
            # A state without the critic's memory is enough to act on. Values are then None until the next reset.
            state = {**state, _CRITIC_MEMORY: np.full_like(present[_CRITIC_MEMORY], np.nan)}
        wanted, given = ({name: np.shape(value) for name, value in it.items()} for it in (present, state))
        if given != wanted:
            raise InputError(f"the state has the shapes {given}, but this actor's has {wanted}.")
        self._state = {
            name: torch.tensor(np.asarray(state[name])).to(it).view_as(it) for name, it in self._state.items()
        }
        self._has_acted = np.array(state["has_acted"], np.bool_).reshape(self._rows)
