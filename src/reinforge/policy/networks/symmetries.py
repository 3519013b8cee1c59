"""The symmetries of a board, as permutations of its numbers and of the actions."""

import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from reinforge.core.errors import SettingsError
from reinforge.policy.networks.board import Layout
from reinforge.spaces.leaves import Array

Symmetry = Literal["flip_columns", "flip_rows", "rotate_180", "rotate_90", "transpose"]

# Each takes an array whose first two axes are the rows and the columns.
_MOVES: dict[str, Callable[[Array], Array]] = {
    "flip_columns": np.fliplr,
    "flip_rows": np.flipud,
    "rotate_180": lambda board: np.rot90(board, 2),
    "rotate_90": np.rot90,
    "transpose": lambda board: board.swapaxes(0, 1),
}


class Symmetries(NamedTuple):
    """All that follow from the named ones, with the identity first. `board.ravel()[cells[k]]` is the kth image."""

    board: str
    """The name of the board's column."""
    names: list[str]
    cells: Array
    actions: Array


def _of_board(name: str, layout: Layout) -> Array:
    rows, columns = layout.sides
    if name in ("rotate_90", "transpose") and rows != columns:
        raise SettingsError(f"algorithm.symmetries: {name} needs a square board, but this is {rows} by {columns}")
    places = np.arange(math.prod(layout.shape)).reshape(layout.shape)
    if layout.planes_last:
        return _MOVES[name](places).ravel()
    return np.moveaxis(_MOVES[name](np.moveaxis(places, 0, -1)), -1, 0).ravel()


def _of_actions(name: str, layout: Layout, count: int) -> Array:
    rows, columns = layout.sides
    cells = rows * columns
    if count in (cells, cells + 1):
        # A last action that is no cell is a pass.
        return np.concatenate([_MOVES[name](np.arange(cells).reshape(rows, columns)).ravel(), np.arange(cells, count)])
    if (name, count) in (("flip_columns", columns), ("flip_rows", rows)):
        return np.arange(count)[::-1]
    raise SettingsError(
        f"algorithm.symmetries: {name} needs an action for each cell of the board, or for each line that it flips. "
        f"The board is {rows} by {columns}, and there are {count} actions."
    )


def symmetries_of(names: Sequence[str], column: str, layout: Layout, actions: int) -> Symmetries:
    """Returns the named symmetries, and all that come of applying one after another."""
    named = [(name, _of_board(name, layout), _of_actions(name, layout, actions)) for name in names]
    found = [("", np.arange(math.prod(layout.shape)), np.arange(actions))]
    for earlier, cells, moves in found:
        for name, own_cells, own_moves in named:
            if not any(np.array_equal(cells[own_cells], known) for _, known, _ in found):
                found.append((f"{earlier} and {name}" if earlier else name, cells[own_cells], moves[own_moves]))
    all_names, all_cells, all_moves = zip(*found, strict=True)
    return Symmetries(column, list(all_names), np.stack(all_cells), np.stack(all_moves))
