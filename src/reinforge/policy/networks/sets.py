"""Resolves the settings `network.sets` and `network.pointers` against an agent's spaces."""

from collections.abc import Mapping
from typing import NoReturn

import numpy as np
from gymnasium import spaces

from reinforge.core.settings import InvalidSettings, suggestion
from reinforge.spaces import AgentSpec
from reinforge.spaces.leaves import Collection, Items, Leaf, Space, wholes


def _refuse(setting: str, problem: str) -> NoReturn:
    raise InvalidSettings.at(f"network.{setting}", problem)


def _find(key: str, among: list[Leaf], root: str, setting: str) -> Leaf:
    """Returns the leaf with this key. Nested keys are joined by slashes, and a space without keys has `root`."""
    by_key = {"/".join(map(str, leaf.path)) or root: leaf for leaf in among}
    if key not in by_key:
        _refuse(setting, f"the {root} has no key '{key}' that the policy uses. {suggestion(key, by_key)}")
    return by_key[key]


def padded_sets(agent: AgentSpec, sets: Mapping[str, str | None]) -> dict[str, Space]:
    """Returns the spaces of the leaves that `sets` names. Boxes with the same validity key form one set."""
    known = wholes(agent.observation_leaves)
    collections = dict[str, Collection]()
    found = dict[str, Space]()
    for key, validity in sets.items():
        leaf = _find(key, known, "observation", "sets")
        box = leaf.space
        if not isinstance(box, spaces.Box) or not leaf.shape:
            _refuse("sets", f"'{key}' should be a Box with one row for each item, but is {leaf.space}")
        collection = Collection("set", leaf.name, None, leaf.shape[0])
        if validity is not None:
            flags = _find(validity, known, "observation", "sets")
            if flags.shape != leaf.shape[:1] or flags.name == leaf.name:
                _refuse("sets", f"'{validity}' should have a flag for each of the {leaf.shape[0]} items of '{key}'")
            collection = collections.setdefault(flags.name, Collection("set", leaf.name, flags.name, leaf.shape[0]))
            found[flags.name] = Items(spaces.Discrete(2), (collection,), flags.dtype)
        low = np.asarray(box.low.min(0))
        high = np.asarray(box.high.max(0))
        found[leaf.name] = Items(spaces.Box(low, high, leaf.shape[1:], leaf.dtype.type), (collection,))
    return found


def pointer_targets(
    agent: AgentSpec, pointers: Mapping[str, str], inputs: Mapping[str, Space]
) -> dict[str, Collection]:
    """Returns the set or the graph's nodes that each pointer picks from, by the name of the action's leaf."""
    found = {}
    seen = [leaf for leaf in agent.observation_leaves if leaf.name in inputs]
    for action_key, key in pointers.items():
        action = _find(action_key, agent.action_leaves, "action", "pointers")
        if not isinstance(action.space, spaces.Discrete):
            _refuse("pointers", f"'{action_key}' should be a Discrete action, but is {action.space}")
        target = _find(key, wholes(seen), "observation", "pointers")
        # Leaves are sorted by name, so a graph's last leaf is one of its nodes.
        space = [inputs[leaf.name] for leaf in seen if (leaf.whole or leaf).name == target.name][-1]
        if not isinstance(space, Items) or space.within[0].kind not in ("set", "nodes"):
            _refuse("pointers", f"'{key}' should be a Sequence, a Graph, or a Box that is listed in network.sets")
        size = space.within[0].size
        if size not in (None, action.space.n):
            _refuse("pointers", f"'{action_key}' has {action.space.n} choices, but '{key}' has {size} items")
        found[action.name] = space.within[0]
    return found
