"""Connectors transform what passes between an env and a policy. This is their base class and their pipeline."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from gymnasium import spaces as gym_spaces
from torch import Tensor, nn

from reinforge.capture import default_device
from reinforge.capture.named import Tensors
from reinforge.core.errors import SettingsError
from reinforge.core.parts import Part
from reinforge.core.settings import suggestion
from reinforge.data.table import Table
from reinforge.policy.networks.encoders import zeros_for
from reinforge.policy.networks.modes import evaluating
from reinforge.spaces.leaves import Array, Space
from reinforge.spaces.ragged import all_padded

Spaces = Mapping[str, Space]
REWARD_SHAPERS = {"scale_reward", "clip_reward"}


class Connector(nn.Module):
    """Changes or adds inputs, which are flat and named (`observation`, `observation/position`), or reshapes rewards.

    Override what you need. If you change an input's shape or dtype, or add one, set its entry in `self.spaces`.
    `self.training` is false in evaluation and deployment. Buffers are saved with the policy.
    """

    _captured_methods = ("after_action",)
    reads_reward = False
    """Whether `forward` needs `inputs["reward"]`, the reward since the agent's last action."""

    def __init__(self, spaces: Spaces) -> None:
        super().__init__()
        self.spaces = dict(spaces)
        """The space of each input after this connector, by name."""

    def initial_state(self) -> Tensors:
        """Returns one agent's state at the start of its episode."""
        return {}

    def forward(self, inputs: Tensors, state: Tensors) -> tuple[Tensors, Tensors]:
        """Takes one step for a batch, and returns the inputs that change or are new, and the next state."""
        return {}, state

    def after_action(self, state: Tensors, action: Tensor) -> Tensors:
        """Returns the state after the agent has acted. The action is encoded as one vector."""
        return state

    def fit(self, inputs: Tensors) -> None:
        """Updates statistics from a rollout's inputs, once that rollout has been learned from."""

    def note_rewards(self, rewards: Array) -> None:
        """Sees a rollout's rewards, just before `fit_returns`."""

    def fit_returns(self, returns: Array) -> None:
        """Updates statistics from a rollout's discounted returns so far, before it is learned from."""

    @property
    def reward_unit(self) -> float:
        """The env's reward that `shape_reward` scales to 1."""
        return 1.0

    def shape_reward(self, reward: Array) -> Array:
        """Returns the rewards as the algorithm should get them."""
        return reward


def select_inputs(spaces: Spaces, keys: tuple[str, ...] | None, default: list[str], owner: str) -> list[str]:
    """Returns the inputs that `keys` name, with or without `observation/`. A key covers all that is nested in it."""
    names: list[str] = []
    for key in keys or ():
        roots = (f"{key}/", f"observation/{key}/")
        found = [name for name in spaces if f"{name}/".startswith(roots)]
        if not found:
            raise SettingsError(f"connectors: {owner} finds no input '{key}'. {suggestion(key, spaces)}")
        names += found
    return default if keys is None else list(dict.fromkeys(names))


class AsVector(Connector):
    """Gives a Dict observation to a network that learned from a dataset's columns as one vector."""

    def __init__(self, spaces: Spaces, places: tuple[int, ...]) -> None:
        super().__init__({"observation": gym_spaces.Box(-np.inf, np.inf, (len(places),))})
        self._names = list(spaces)
        runs = np.split(np.array(places), np.flatnonzero(np.diff(places) != 1) + 1)
        self._slices = [slice(int(run[0]), int(run[-1]) + 1) for run in runs]

    def forward(self, inputs: Tensors, state: Tensors) -> tuple[Tensors, Tensors]:
        flat = torch.cat([inputs[name].reshape(inputs[name].shape[0], -1).float() for name in self._names], 1)
        return {"observation": torch.cat([flat[:, run] for run in self._slices], 1)}, state


def _overrides(connector: Connector, method: str) -> bool:
    return getattr(type(connector), method) is not getattr(Connector, method)


def _count_through_last(flags: list[bool]) -> int:
    """Returns the number of flags up to and including the last that is true."""
    return max((place for place, flag in enumerate(flags, 1) if flag), default=0)


def _own(state: Tensors, index: int) -> Tensors:
    prefix = f"connector/{index}/"
    return {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}


def _named(state: Tensors, index: int) -> Tensors:
    return {f"connector/{index}/{name}": value for name, value in state.items()}


class Pipeline(nn.Module):
    """Runs a policy's connectors in order, in two parts.

    Those up to the last one with a state run once for each step, in `observe`, and tables store their output. The rest
    run in `forward`, in every pass of the network, so stored rows are always normalised by the latest statistics.
    """

    def __init__(
        self, parts: Sequence[Part], spaces: Spaces, action_size: int, trust_code: bool, vector: tuple[int, ...] = ()
    ) -> None:
        super().__init__()
        chain: list[Connector] = [AsVector(spaces, vector)] if vector else []
        stages = [dict(spaces), *(link.spaces for link in chain)]
        first = len(chain)
        for part in parts:
            connector = part.build(stages[-1], trust_code=trust_code, action_size=action_size)
            if not isinstance(connector, Connector):
                raise SettingsError(f"connectors: {part.name} should be a subclass of reinforge.Connector")
            _check_outputs(part.name, connector, stages[-1])
            chain.append(connector)
            stages.append(connector.spaces)
        # `AsVector` has no weights and stays out of this list, so that it does not shift the others' names.
        self.connectors = nn.ModuleList(chain[first:])
        split = _count_through_last([bool(link.initial_state()) or link.reads_reward for link in chain])
        self._chain = chain
        self._stateful = chain[:split]
        self._stateless = chain[split:]
        for part, connector in zip(parts, self._stateful[first:], strict=False):
            if _overrides(connector, "fit"):
                raise SettingsError(
                    f"connectors: {part.name} keeps statistics, so put it after {parts[split - first - 1].name}"
                )
        self._fitted = _count_through_last([_overrides(link, "fit") for link in self._stateless])
        self.stored_spaces = stages[split]
        self.spaces = stages[-1]
        self.reads_reward = any(connector.reads_reward for connector in chain)
        self.observes = split > 0

    @property
    def for_acting(self) -> list[Connector]:
        """The connectors that take part in acting, and do not only shape rewards."""
        return [link for link in self._chain if _overrides(link, "forward") or _overrides(link, "after_action")]

    def initial_state(self) -> Tensors:
        """Returns one agent's state at the start of its episode, as `connector/INDEX/NAME`."""
        state: Tensors = {}
        for index, connector in enumerate(self._stateful):
            state |= _named(connector.initial_state(), index)
        return state

    def observe(self, inputs: Tensors, state: Tensors) -> tuple[Tensors, Tensors]:
        """Runs the stateful connectors, and returns the inputs that they change and their next state."""
        changed: Tensors = {}
        following: Tensors = {}
        for index, connector in enumerate(self._stateful):
            outputs, own = connector(inputs | changed, _own(state, index))
            changed |= outputs
            following |= _named(own, index)
        return changed, following

    def after_action(self, state: Tensors, action: Tensor) -> Tensors:
        """Returns the stateful connectors' state [batch, ...] after an encoded action [batch, size]."""
        following: Tensors = {}
        for index, connector in enumerate(self._stateful):
            following |= _named(connector.after_action(_own(state, index), action), index)
        return following

    def forward(self, stored: Tensors) -> Tensors:
        """Turns stored inputs into the network's inputs. Both are [length, batch, ...]."""
        inputs = {name: stored[name].flatten(0, 1) for name in self.stored_spaces}
        for connector in self._stateless:
            inputs |= connector(inputs, {})[0]
        leading: tuple[int, ...] = ()
        if self.stored_spaces:
            leading = stored[next(iter(self.stored_spaces))].shape[:2]
        return {name: torch.unflatten(inputs[name], 0, leading) for name in self.spaces}

    def fit(self, table: Table, rows: Array, device: torch.device) -> None:
        """Updates the connectors' statistics from these rows. Each sees the output of those before it."""
        if not self._fitted or not len(rows):
            return
        stored = all_padded(table.gather(self.stored_spaces, rows))
        inputs = {name: torch.from_numpy(column).to(device) for name, column in stored.items()}
        with torch.no_grad(), default_device(device):
            for connector in self._stateless[: self._fitted - 1]:
                connector.fit(inputs)
                inputs |= connector(inputs, {})[0]
            self._stateless[self._fitted - 1].fit(inputs)

    def note_rewards(self, rewards: Array) -> None:
        for connector in self._chain:
            connector.note_rewards(rewards)

    def fit_returns(self, returns: Array) -> None:
        for connector in self._chain:
            connector.fit_returns(returns)

    @property
    def reward_unit(self) -> float:
        return math.prod(connector.reward_unit for connector in self._chain)

    def shape_reward(self, reward: Array) -> Array:
        for connector in self._chain:
            reward = connector.shape_reward(reward)
        return reward


def _form_of(columns: Tensors, key: str) -> str:
    if key not in columns:
        return "nothing"
    return f"{tuple(columns[key].shape[1:])} {columns[key].dtype}"


def _check_outputs(name: str, connector: Connector, spaces: Spaces) -> None:
    """Tries a connector once, as an output that differs from its declared space would later fail far from its cause."""
    inputs = zeros_for(spaces, 2)
    if connector.reads_reward:
        inputs["reward"] = torch.zeros(2)
    state = {key: value.expand(2, *value.shape) for key, value in connector.initial_state().items()}
    with torch.no_grad(), evaluating(connector):
        outputs = inputs | connector(inputs, state)[0]
    dropped = spaces.keys() - connector.spaces.keys()
    if dropped:
        raise SettingsError(f"connectors: {name} may change or add inputs, but it removes {dropped.pop()}")
    declared = zeros_for(connector.spaces, 2)
    for key in (outputs.keys() | declared.keys()) - {"reward"}:
        found = _form_of(outputs, key)
        wanted = _form_of(declared, key)
        if found != wanted:
            raise SettingsError(f"connectors: {name} gives {found} for '{key}', but its `spaces` declares {wanted}")
