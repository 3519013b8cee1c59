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
    if isinstance(item := items.item, spaces.Box):
        return spaces.Box(np.stack([item.low] * count), np.stack([item.high] * count), dtype=leaf.dtype.type)
    if isinstance(leaf.space, spaces.MultiDiscrete):
        return spaces.MultiDiscrete([2] * count, leaf.dtype.type)
    return (
        spaces.Box(0, 1, (count,), leaf.dtype.type) if isinstance(leaf.space, spaces.Box) else spaces.MultiBinary(count)
    )


def set_sizes(spec: PolicySpec, env: AgentSpec) -> dict[str, int]:
    """Returns, for these spaces, the rows of each padded set and the choices of the pointers into any collection."""
    shapes = {leaf.name: leaf.shape for leaf in env.observation_leaves}
    sizes = {it.within[0].name: shapes[leaf.name][0] for leaf, it in _padded_leaves(spec) if shapes.get(leaf.name)}
    counts = {it.name: int(it.space.n) for it in env.action_leaves if isinstance(it.space, spaces.Discrete)}
    return {it.name: counts[name] for name, it in spec.pointers.items() if name in counts} | sizes


def _mask_lengths(spec: PolicySpec, observation: Any, info: Any) -> dict[str, int]:
    """Returns the number of entries that the mask has for each pointer, by the name of its collection."""
    path, lengths = spec.agent.mask_path, {}
    for leaf in spec.agent.action_leaves:
        with suppress(SpaceViolation):
            mask = pick(observation, path) if path else mask_in(info if isinstance(info, Mapping) else None)
            if leaf.name in spec.pointers and (own := as_numbers(pick(mask, leaf.path))) is not None and own.ndim:
                lengths[spec.pointers[leaf.name].name] = own.shape[-1]
    return lengths


def sizes_shown(spec: PolicySpec, observation: Any, info: Any, is_batch: bool) -> dict[str, int]:
    """Returns the sizes that an observation needs. Its faults are reported later, when it is read."""
    sizes, leaves = set_sizes(spec, spec.agent), {(it.whole or it).name: it for it in spec.agent.observation_leaves}
    masked = _mask_lengths(spec, observation, info) if spec.agent.mask else {}
    for name, trained in sizes.items():
        limit = ITEMS["set"]
        with suppress(SpaceViolation):
            leaf, value = leaves[name], pick(observation, leaves[name].path)
            if whole := leaf.whole:
                collection = next(it for it in spec.pointers.values() if it.name == name)
                rows = value if is_batch and isinstance(value, tuple | list) else [value]
                lengths = (len(read_collection(whole.space, name, it)[str(collection.exists)]) for it in rows)
                count, limit = max([1, *lengths]), ITEMS[collection.kind]
                sizes[name] = masked[name] if masked.get(name, 0) >= count else max(trained, count)
            elif (array := as_numbers(value)) is not None and array.size and array.ndim == len(leaf.shape) + is_batch:
                sizes[name] = array.shape[is_batch]
        if sizes[name] > (limit := max(limit, trained)):
            raise SpaceViolation(f"{name} has {sizes[name]:,} places for items, which is above the limit of {limit:,}")
    return sizes


def at_sizes(policy: AnyPolicy, sizes: Mapping[str, int]) -> AnyPolicy:
    """Returns the policy for spaces with these sizes, which are by the name of the collection."""
    spec, agent = policy.spec, policy.spec.agent
    if spec.pointers and any(it.name == "previous_action" for it in spec.connectors):
        raise SettingsError("connectors: previous_action ties a pointer to the number of choices that it trained with")
    named = {leaf.name: leaf.space for leaf in agent.action_leaves}
    rows = {it.name: _with_rows(it, items, sizes[items.within[0].name]) for it, items in _padded_leaves(spec)}
    choices: dict[str, Space] = {
        name: spaces.Discrete(sizes[it.name], start=named[name].start, dtype=named[name].dtype)  # type: ignore[attr-defined, arg-type]
        for name, it in spec.pointers.items()
    }
    agent = agent.changed(
        observation_space=replaced(agent.observation_space, "observation", rows),
        action_space=replaced(agent.action_space, "action", choices),
    )
    return policy.for_spec(spec.changed(agent=agent))
