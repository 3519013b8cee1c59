"""Symmetry: a user's function mirrors the rows of a rollout, and the policy learns from both versions."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from reinforge.capture.named import Tensors
from reinforge.core.errors import SettingsError
from reinforge.core.registry import find_function
from reinforge.data.table import Table
from reinforge.policy import NetworkPolicy
from reinforge.policy.networks.continuous import Continuous
from reinforge.spaces import AgentSpec
from reinforge.spaces.leaves import Array, Arrays, Leaf, choices, nest
from reinforge.spaces.mask_forms import element_counts
from reinforge.spaces.observations import ObservationReader
from reinforge.spaces.values import conform, pick, shaped
from reinforge.spaces.violation import SpaceViolation

MIRRORED = "mirrored/"
"""The prefix of the columns that hold each row's mirror image."""

_TRIAL_ROWS = 37
_TOLERANCE = 1e-4


def _refusal(problem: str) -> SettingsError:
    return SettingsError(f"algorithm.mirror: {problem}")


def with_mirrored_rows(minibatch: Tensors) -> Tensors:
    """Returns a minibatch [length, 2 * batch] of the rows and then their mirror images.

    An image has its row's advantage, target and old log-probability. `original` is true for the valid rows themselves.
    """
    own = {name: column for name, column in minibatch.items() if not name.startswith(MIRRORED)}
    doubled = {name: torch.cat([column, minibatch.get(MIRRORED + name, column)], 1) for name, column in own.items()}
    valid = minibatch["valid"]
    return doubled | {"original": torch.cat([valid, torch.zeros_like(valid)], 1)}


def _check_policy(policy: NetworkPolicy) -> None:
    """Raises if the policy reads something that the user's function does not get."""
    agent = policy.spec.agent
    if policy.initial_memory(critic=True):
        raise _refusal("does not work with network.memory, as the memory of the mirrored past is unknown")
    if policy.connectors.observes:
        raise _refusal("does not work with a connector that remembers earlier steps. Put that history in the env")
    if agent.state_leaves:
        raise _refusal("does not work with central_critic, as the function does not get the global state")
    if agent.dependent_masks:
        raise _refusal("does not work with an action mask that depends on earlier choices")
    for leaf in agent.observation_leaves:
        if leaf.whole:
            raise _refusal(f"needs observations of a fixed size, but {leaf.whole.name} is {leaf.whole.space}")


class MirrorFunction:
    """Calls the user's function on columns [rows, ...] in the env's units, and checks what it returns."""

    def __init__(self, function: Callable[..., Any], agent: AgentSpec) -> None:
        self._function = function
        self._agent = agent
        self._reader = ObservationReader(agent)

    def __call__(self, columns: Arrays) -> Arrays:
        """Returns the mirrored leaves of the observation and the action. An observation's mask is passed, not read."""
        agent = self._agent
        given = agent.with_mask_leaves(columns)
        # The function gets copies, so it may change them in place.
        observations = nest(agent.observation_space, "observation", lambda name: given[name].copy())
        actions = nest(agent.action_space, "action", lambda name: given[name].copy())
        rows = len(given[agent.action_leaves[0].name])
        try:
            returned = self._function(observations, actions)
        except Exception as error:
            raise _refusal(f"raised {type(error).__name__} on a batch of {rows} rows: {error}") from error
        if not isinstance(returned, tuple) or len(returned) != 2:
            raise _refusal(f"should return (observations, actions), but gave {returned!r:.80}")
        try:
            return self._read(*returned, rows)
        except SpaceViolation as error:
            raise _refusal(f"in its result for {rows} rows, {error}") from None

    def _read(self, observations: Any, actions: Any, rows: int) -> Arrays:
        columns = self._reader.allocate(rows)
        self._reader.write_batch(columns, observations, rows)
        self._reader.check(columns, final=True)
        columns.pop("mask", None)
        for leaf in self._agent.action_leaves:
            value = pick(actions, leaf.path, "action")
            if choices(leaf.space):
                columns[leaf.name] = conform(leaf, value, (rows, *leaf.shape))
            else:
                columns[leaf.name] = shaped(leaf.name, value, (rows, *leaf.shape))
        return columns


def _samples(agent: AgentSpec, rows: int) -> Arrays:
    """Returns seeded random columns [rows, ...] of the observation and the action, with a mask that allows all."""
    columns = {"mask": np.ones((rows, agent.mask_size), np.bool_)}
    for seed, leaf in enumerate([*agent.observation_leaves, *agent.action_leaves]):
        space = copy.deepcopy(leaf.space)
        space.seed(seed)
        columns[leaf.name] = np.stack([space.sample() for _ in range(rows)])
    return columns


def _is_inside(leaf: Leaf, values: Array) -> bool:
    found = choices(leaf.space)
    if found:
        start, count = found
        return bool(((values >= start) & (values < start + count)).all())
    space: Any = leaf.space
    slack = _TOLERANCE * (1 + np.abs(values))
    return bool(((values >= space.low - slack) & (values <= space.high + slack)).all())


def _check_function(mirror: MirrorFunction, agent: AgentSpec) -> None:
    """Raises unless random actions stay in their space, and mirroring twice gives the rows back."""
    samples = _samples(agent, _TRIAL_ROWS)
    once = mirror(samples)
    for leaf in agent.action_leaves:
        if not _is_inside(leaf, once[leaf.name]):
            raise _refusal(f"takes {leaf.name} outside {leaf.space}. It gets and returns actions in the env's units")
    for name, twice in mirror(samples | once).items():
        if not np.allclose(twice, samples[name], rtol=_TOLERANCE, atol=_TOLERANCE):
            raise _refusal(f"mirroring twice should change nothing, but it changes {name}")


def _mask_order(mirror: MirrorFunction, agent: AgentSpec) -> Array:
    """Returns for each entry of a flat mask the entry of its mirrored choice, found by mirroring every choice."""
    counts = element_counts(agent.action_space)
    offsets = np.cumsum([0, *counts])
    # Each row makes one choice, and leaves the other discrete elements at their first value.
    indices = np.zeros((agent.mask_size, len(counts)), np.int64)
    for element, count in enumerate(counts):
        indices[offsets[element] : offsets[element + 1], element] = np.arange(count)

    columns = {name: column.repeat(agent.mask_size, 0) for name, column in _samples(agent, 1).items()}
    starts = {}
    done = 0
    for leaf in agent.action_leaves:
        found = choices(leaf.space)
        if found:
            starts[leaf.name] = found[0]
            own = indices[:, done : done + found[0].size].reshape(-1, *leaf.shape)
            columns[leaf.name] = (own + found[0]).astype(leaf.dtype)
            done += found[0].size
    result = mirror(columns)
    mirrored = np.hstack([(result[name] - start).reshape(agent.mask_size, -1) for name, start in starts.items()])

    order = np.arange(agent.mask_size)
    for element, count in enumerate(counts):
        entries = slice(offsets[element], offsets[element + 1])
        moved = np.flatnonzero(np.ptp(mirrored[entries], axis=0))
        if len(moved) == 1:
            order[entries] = offsets[moved[0]] + mirrored[entries, moved[0]]
        elif count > 1:
            raise _refusal("with an action mask, it must map each discrete element of the action to one element")
    return order


class Mirror:
    """Mirrors stored rows. It works before normalisation, and so outside the captured loss."""

    def __init__(self, function: str | Callable[..., Any], policy: NetworkPolicy) -> None:
        _check_policy(policy)
        agent = policy.spec.agent
        self._policy = policy
        self._function = MirrorFunction(find_function(function), agent)
        _check_function(self._function, agent)
        self._mask_order = _mask_order(self._function, agent) if agent.mask else None
        self._inputs = [*policy.input_names, *policy.spec.critic_spaces]
        self.columns = [MIRRORED + name for name in (*self._inputs, *policy.action_names)]
        """The names of the columns that `add_columns` adds."""

    def _actions_for_env(self, table: Table, rows: Array) -> Arrays:
        actions = {}
        for name, marginal in self._policy.head.by_leaf.items():
            stored = torch.from_numpy(table[name][rows]).to(self._policy.device)
            if isinstance(marginal, Continuous):
                # The probability is that of the sample before clipping, so that sample is what must be mirrored.
                action = (marginal.centre + marginal.radius * stored).reshape(len(rows), *marginal.shape)
            else:
                action = marginal.to_env(stored)
            actions[name] = action.numpy(force=True)
        return actions

    def _check_legal(self, mirrored: Arrays) -> None:
        discrete = [leaf.name for leaf in self._policy.spec.agent.action_leaves if choices(leaf.space)]
        offsets = np.cumsum([0, *element_counts(self._policy.spec.agent.action_space)])[:-1]
        taken = np.hstack([mirrored[name] for name in discrete]) + offsets
        if not np.take_along_axis(mirrored["mask"], taken, 1).all():
            raise _refusal("with an action mask, it must mirror an action in the same way whatever the observation")

    @torch.no_grad()
    def of_rows(self, table: Table, rows: Array) -> Arrays:
        """Returns the mirrored inputs and actions [rows, ...] of these trainable rows, in the units of the table."""
        mirrored = self._function(table.gather(self._inputs, rows) | self._actions_for_env(table, rows))
        for name, marginal in self._policy.head.by_leaf.items():
            action = torch.tensor(np.ascontiguousarray(mirrored[name]), device=self._policy.device)
            mirrored[name] = marginal.from_env(action).numpy(force=True)
        if self._mask_order is not None:
            mirrored["mask"] = table["mask"][rows][:, self._mask_order]
            self._check_legal(mirrored)
        return mirrored

    def add_columns(self, table: Table, rows: Array) -> None:
        """Adds the mirror images of these trainable rows to the table, in the columns `mirrored/...`."""
        for name in (*self._inputs, *self._policy.action_names):
            table[MIRRORED + name] = table[name].copy()
        if len(rows):
            for name, values in self.of_rows(table, rows).items():
                table[MIRRORED + name][rows] = values

    def with_images(self, table: Table, rows: Array) -> tuple[Table, Array]:
        """Returns a table of these rows' inputs followed by their mirror images, and all its rows."""
        inputs = {name: np.concatenate([table[name][rows], table[MIRRORED + name][rows]]) for name in self._inputs}
        return Table(inputs), np.arange(2 * len(rows))
