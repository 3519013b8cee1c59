"""A policy's weights do not depend on the size of its sets, so it can act where they are larger or smaller."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np
from gymnasium import spaces

from reinforge.core.errors import SettingsError
from reinforge.core.limits import ITEMS
from reinforge.policy.network import PolicyNetwork
from reinforge.policy.networks.spec import PolicySpec
from reinforge.spaces import AgentSpec, SpaceViolation
from reinforge.spaces.collections import read_collection
from reinforge.spaces.leaves import Items, Leaf, Space, replaced
from reinforge.spaces.spec import mask_in
from reinforge.spaces.values import as_numbers, pick

AnyPolicy = TypeVar("AnyPolicy", bound=PolicyNetwork)


def _padded_leaves(spec: PolicySpec) -> list[tuple[Leaf, Items]]:
    inputs = spec.actor_spaces | spec.critic_spaces
    found = [(leaf, inputs[leaf.name]) for leaf in spec.agent.observation_leaves]
    return [(leaf, space) for leaf, space in found if isinstance(space, Items) and not leaf.whole]


def _with_rows(leaf: Leaf, items: Items, count: int) -> Space:
    item = items.item
    if isinstance(item, spaces.Box):
        return spaces.Box(np.stack([item.low] * count), np.stack([item.high] * count), dtype=leaf.dtype.type)
    if isinstance(leaf.space, spaces.MultiDiscrete):
        return spaces.MultiDiscrete([2] * count, leaf.dtype.type)
    if isinstance(leaf.space, spaces.Box):
        return spaces.Box(0, 1, (count,), leaf.dtype.type)
    return spaces.MultiBinary(count)


def set_sizes(spec: PolicySpec, env: AgentSpec) -> dict[str, int]:
    """Returns, for these spaces, the rows of each padded set and the choices of the pointers into any collection."""
    shapes = {leaf.name: leaf.shape for leaf in env.observation_leaves}
    counts = {leaf.name: int(leaf.space.n) for leaf in env.action_leaves if isinstance(leaf.space, spaces.Discrete)}
    sizes = {collection.name: counts[name] for name, collection in spec.pointers.items() if name in counts}
    for leaf, items in _padded_leaves(spec):
        if shapes.get(leaf.name):
            sizes[items.within[0].name] = shapes[leaf.name][0]
    return sizes


def _mask_lengths(spec: PolicySpec, observation: Any, info: Any) -> dict[str, int]:
    """Returns the number of entries that the mask has for each pointer, by the name of its collection."""
    path = spec.agent.mask_path
    lengths = {}
    for leaf in spec.agent.action_leaves:
        with suppress(SpaceViolation):
            if path:
                mask = pick(observation, path)
            else:
                mask = mask_in(info if isinstance(info, Mapping) else None)
            if leaf.name in spec.pointers:
                own = as_numbers(pick(mask, leaf.path))
                if own is not None and own.ndim:
                    lengths[spec.pointers[leaf.name].name] = own.shape[-1]
    return lengths


def sizes_shown(spec: PolicySpec, observation: Any, info: Any, is_batch: bool) -> dict[str, int]:
    """Returns the sizes that an observation needs. Its faults are reported later, when it is read."""
    sizes = set_sizes(spec, spec.agent)
    leaves = {(leaf.whole or leaf).name: leaf for leaf in spec.agent.observation_leaves}
    masked = _mask_lengths(spec, observation, info) if spec.agent.mask else {}
    for name, trained in sizes.items():
        limit = ITEMS["set"]
        with suppress(SpaceViolation):
            leaf = leaves[name]
            value = pick(observation, leaf.path)
            whole = leaf.whole
            if whole:
                collection = next(target for target in spec.pointers.values() if target.name == name)
                if is_batch and isinstance(value, tuple | list):
                    rows = value
                else:
                    rows = [value]
                lengths = [len(read_collection(whole.space, name, row)[str(collection.exists)]) for row in rows]
                count = max([1, *lengths])
                limit = ITEMS[collection.kind]
                if masked.get(name, 0) >= count:
                    sizes[name] = masked[name]
                else:
                    sizes[name] = max(trained, count)
            else:
                array = as_numbers(value)
                axis = 1 if is_batch else 0
                if array is not None and array.size and array.ndim == len(leaf.shape) + axis:
                    sizes[name] = array.shape[axis]
        limit = max(limit, trained)
        if sizes[name] > limit:
            raise SpaceViolation(f"{name} has {sizes[name]:,} places for items, which is above the limit of {limit:,}")
    return sizes


def at_sizes(policy: AnyPolicy, sizes: Mapping[str, int]) -> AnyPolicy:
    """Returns the policy for spaces with these sizes, which are by the name of the collection."""
    spec = policy.spec
    agent = spec.agent
    if spec.pointers and any(part.name == "previous_action" for part in spec.connectors):
        raise SettingsError("connectors: previous_action ties a pointer to the number of choices that it trained with")
    named = {leaf.name: leaf.space for leaf in agent.action_leaves}
    rows = {leaf.name: _with_rows(leaf, items, sizes[items.within[0].name]) for leaf, items in _padded_leaves(spec)}
    choices: dict[str, Space] = {
        name: spaces.Discrete(sizes[target.name], start=named[name].start, dtype=named[name].dtype)  # type: ignore[attr-defined, arg-type]
        for name, target in spec.pointers.items()
    }
    agent = agent.changed(
        observation_space=replaced(agent.observation_space, "observation", rows),
        action_space=replaced(agent.action_space, "action", choices),
    )
    return policy.for_spec(spec.changed(agent=agent))
