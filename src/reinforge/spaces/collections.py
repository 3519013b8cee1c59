"""Converts members of Sequence, Graph, Text and OneOf spaces into the values of their leaves, and back.

An empty collection is stored as one item of zeros that does not exist, so that its leaves keep their shapes.
"""

from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
from gymnasium import spaces

from reinforge.core import limits
from reinforge.spaces.leaves import (
    Array,
    Arrays,
    Collection,
    Items,
    Leaf,
    Space,
    child_name,
    children,
    choices,
    collections_in,
    has_ragged_column,
    is_text,
    item_space,
    leaves,
    varies,
)
from reinforge.spaces.ragged import ragged, stacked
from reinforge.spaces.values import all_finite, as_number, conform, pick
from reinforge.spaces.violation import SpaceViolation

_GRAPH_FIELDS = "nodes", "edges", "edge_links"


@cache
def _all_true(count: int) -> Array:
    """Returns a flag for each of this many items."""
    # All rows with this many items share one array, which saves memory in a replay buffer.
    return np.ones(count, np.bool_)


def blanks(space: Space, name: str) -> Arrays:
    """Returns one row of each leaf, in which every number is 0 and no item exists."""
    columns = {}
    for leaf in leaves(space, name):
        column = np.zeros((1, *(item_space(leaf.space).shape or ())), leaf.dtype)
        if isinstance(leaf.space, Items):
            for _ in leaf.space.axes:
                column = ragged([column])
        columns[leaf.name] = column
    return columns


def _count(name: str, values: Any) -> int:
    if isinstance(values, str | Mapping) or not hasattr(values, "__len__") or getattr(values, "ndim", 1) == 0:
        raise SpaceViolation(f"{name} should have one value for each item, but is {values!r:.80}")
    return len(values)


def _checked(space: Space, name: str, values: Any) -> Array:
    shape = space.shape or ()
    count = _count(name, values)
    if not count:
        return np.zeros((0, *shape), space.dtype)
    array = np.array(conform(Leaf(name, (), space), values, (count, *shape)))
    found = choices(space)
    if found:
        outside = (array < found[0]) | (array >= found[0] + found[1])
        if outside.any():
            raise SpaceViolation(f"{name} holds {array[outside][0]}, which is outside {space}")
    elif array.dtype.kind == "f" and not all_finite(array):
        raise SpaceViolation(f"{name}{np.argwhere(~np.isfinite(array))[0].tolist()} is {array[~np.isfinite(array)][0]}")
    return array


def read_each(space: Space, name: str, values: Any, is_stacked: bool = False) -> Arrays:
    """Returns columns with a row for each value. A Dict or Tuple that `is_stacked` has one batch under each key."""
    inner = children(space)
    if inner is not None:
        columns: Arrays = {}
        is_stacked = isinstance(values, Mapping) or (is_stacked and isinstance(space, spaces.Tuple))
        if not is_stacked:
            _count(name, values)
        for key, child in inner.items():
            if is_stacked:
                own = pick(values, (key,), name)
            else:
                own = [pick(value, (key,), name) for value in values]
            columns |= read_each(child, child_name(name, key), own, is_stacked)
        return columns
    if not varies(space):
        return {name: _checked(space, name, values)}
    if not _count(name, values):
        return {key: column[:0] for key, column in blanks(space, name).items()}
    rows = [read_collection(space, name, value) for value in values]
    return {
        leaf.name: stacked([row[leaf.name] for row in rows], has_ragged_column(leaf.space))
        for leaf in leaves(space, name)
    }


def _refuse_beyond_limit(collection: Collection, count: int) -> None:
    limit = limits.ITEMS[collection.kind]
    if count > limit:
        unit = {"set": "items", "text": "bytes"}.get(collection.kind, collection.kind)
        raise SpaceViolation(f"{collection.name} has {count:,} {unit}, and the limit is {limit:,}")


def _with_exists(collection: Collection, columns: Arrays) -> Arrays:
    """Checks that all leaves have as many items, and adds the leaf that marks them."""
    assert collection.exists
    counts = set(map(len, columns.values()))
    if len(counts) > 1:
        found = ", ".join(f"{name} has {len(column)}" for name, column in columns.items())
        raise SpaceViolation(f"the parts of {collection.name} should have one value for each item, but {found}")
    count = max(counts, default=0)
    _refuse_beyond_limit(collection, count)
    return columns | {collection.exists: _all_true(count)}


def _read_graph(space: spaces.Graph, name: str, value: Any) -> Arrays:
    if isinstance(value, Mapping) and "nodes" in value and set(value) <= set(_GRAPH_FIELDS):
        value = [value.get(key) for key in _GRAPH_FIELDS]
    if not isinstance(value, tuple | list) or len(value) != len(_GRAPH_FIELDS):
        raise SpaceViolation(f"{name} should be a GraphInstance(nodes, edges, edge_links), but is {value!r:.80}")
    (nodes, node_space, nodes_name), (edges, edge_space, edges_name) = collections_in(space, name)
    given_nodes, given_edges, given_links = value
    columns = _with_exists(nodes, read_each(node_space, nodes_name, given_nodes, is_stacked=True))
    count = len(columns[nodes.exists or ""])
    if given_links is None:
        given_links = ()
    links = _checked(spaces.Box(0, 1, (2,), np.int64), edges.links, given_links)
    outside = (links < 0) | (links >= count)
    if outside.any():
        raise SpaceViolation(f"{edges.links} names the node {links[outside][0]}, but there are {count} nodes")
    if given_edges is not None and space.edge_space is None:
        raise SpaceViolation(f"{name} has values on its edges, but its space has no edge_space")
    if given_edges is None:
        features = read_each(edge_space, edges_name, ())
    else:
        features = read_each(edge_space, edges_name, given_edges, is_stacked=True)
    return columns | _with_exists(edges, features | {edges.links: links})


def _read_choice(space: Space, name: str, value: Any) -> Arrays:
    options = collections_in(space, name)
    if not isinstance(value, tuple | list) or len(value) != 2 or as_number(value[0]) not in range(len(options)):
        raise SpaceViolation(f"{name} should be (index, value), with an index below {len(options)}: {value!r:.80}")
    option, own_space, own_name = options[int(value[0])]
    columns = blanks(space, name) | read_each(own_space, own_name, [value[1]]) | {option.exists or "": _all_true(1)}
    return {key: column[0] for key, column in columns.items()}


def text_cell(text: str) -> Array:
    """Returns a text's UTF-8 bytes, as a uint8 array [bytes]."""
    return np.frombuffer(text.encode(errors="replace"), np.uint8).copy()


def text_from(cell: Array) -> str:
    """Undoes `text_cell`, and drops any padding."""
    return cell.tobytes().rstrip(b"\0").decode()


def read_collection(space: Space, name: str, value: Any) -> Arrays:
    """Returns each leaf's value in one row."""
    if isinstance(space, spaces.OneOf):
        return _read_choice(space, name, value)
    if isinstance(space, spaces.Graph):
        cells = _read_graph(space, name, value)
    else:
        ((collection, own_space, own_name),) = collections_in(space, name)
        if isinstance(space, spaces.Sequence):
            cells = _with_exists(collection, read_each(own_space, own_name, value, space.stack))
        elif isinstance(value, str):
            cells = {own_name: text_cell(value)}
            _refuse_beyond_limit(collection, len(cells[own_name]))
        else:
            raise SpaceViolation(f"{name} should be a str, but is {value!r:.80}")
    empty = [key for key, cell in cells.items() if not len(cell)]
    if empty:
        blank = blanks(space, name)
        cells |= {key: blank[key][0] for key in empty}
    return cells


def _each_value(space: Space, name: str, columns: Arrays, count: int, as_stacked: bool) -> Any:
    """Undoes `read_each`."""
    inner = children(space) if as_stacked else None
    if inner is not None:
        parts = {key: _each_value(child, child_name(name, key), columns, count, True) for key, child in inner.items()}
        if isinstance(space, spaces.Dict):
            return parts
        return tuple(parts.values())
    if as_stacked and not varies(space):
        return columns[name][:count]
    names = [leaf.name for leaf in leaves(space, name)]
    return tuple(value_from(space, name, {key: columns[key][at] for key in names}) for at in range(count))


def value_from(space: Space, name: str, row: Arrays) -> Any:
    """Rebuilds a member of any space from its leaves' values in one row."""
    inner = children(space)
    if inner is not None:
        parts = {key: value_from(child, child_name(name, key), row) for key, child in inner.items()}
        if isinstance(space, spaces.Dict):
            return parts
        return tuple(parts.values())
    if not varies(space):
        return row[name]
    found = collections_in(space, name)
    if is_text(space):
        return text_from(row[found[0][2]])
    counts = [int(np.sum(row[collection.exists or ""])) for collection, _, _ in found]
    if isinstance(space, spaces.OneOf):
        index = counts.index(1)
        _, option_space, option_name = found[index]
        return index, value_from(option_space, option_name, row)
    if isinstance(space, spaces.Sequence):
        _, own_space, own_name = found[0]
        return _each_value(own_space, own_name, row, counts[0], space.stack)
    (_, node_space, nodes_name), (edge_collection, edge_space, edges_name) = found
    node_count, edge_count = counts
    nodes = _each_value(node_space, nodes_name, row, node_count, as_stacked=True)
    if not edge_count:
        return spaces.GraphInstance(nodes, None, None)
    edges = None
    if children(edge_space) != {}:
        edges = _each_value(edge_space, edges_name, row, edge_count, as_stacked=True)
    return spaces.GraphInstance(nodes, edges, row[edge_collection.links][:edge_count])
