"""Minari has no Sequence, Graph or OneOf space, so a dataset holds each member of one as JSON text."""

import json
from typing import Any

from gymnasium import spaces

from reinforge.spaces import AgentSpec
from reinforge.spaces.collections import value_from
from reinforge.spaces.json_form import any_text
from reinforge.spaces.leaves import Arrays, Leaf, Space, is_text, nest, replaced, varies, wholes


def _collections(agent: AgentSpec) -> list[Leaf]:
    return [leaf for leaf in wholes(agent.observation_leaves) if varies(leaf.space)]


def stored_space(agent: AgentSpec) -> Space:
    """Returns the observation space with a Text space in place of each collection."""
    texts = {leaf.name: any_text() for leaf in _collections(agent) if not isinstance(leaf.space, spaces.Text)}
    return replaced(agent.observation_space, "observation", texts)


def stored_observations(agent: AgentSpec, columns: Arrays) -> Any:
    """Returns a trajectory's observations, nested as `stored_space` is."""
    known: dict[str, Any] = agent.with_mask_leaves(columns)
    rows = [{name: column[row] for name, column in columns.items()} for row in range(len(columns["reward"]))]
    for leaf in _collections(agent):
        values = [value_from(leaf.space, leaf.name, row) for row in rows]
        if is_text(leaf.space):
            known[leaf.name] = values
        else:
            known[leaf.name] = [json.dumps(value, default=_listed) for value in values]
    return nest(agent.observation_space, "observation", known.__getitem__)


def _listed(value: Any) -> Any:
    return value.tolist()


def read_values(leaf: Leaf, texts: list[str]) -> list[Any]:
    """Returns the members of a collection's space that these stored texts stand for."""
    if is_text(leaf.space):
        return texts
    return list(map(json.loads, texts))
