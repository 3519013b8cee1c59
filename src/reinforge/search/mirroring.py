"""Tries the symmetries that a user has named, by playing a game beside its mirror image."""

import random
from collections.abc import Sequence

import numpy as np

from reinforge.core.errors import SettingsError
from reinforge.envs.positions import Position
from reinforge.policy.networks.symmetries import Symmetries
from reinforge.search.sandbox import Sandbox
from reinforge.spaces.leaves import Array, Arrays
from reinforge.spaces.ragged import same_values

_GAMES = 10
_LONGEST = 200


def _refuse_other_parts(ours: Arrays, theirs: Arrays, board: str) -> None:
    """Training mirrors only the board and the mask, so all else must be the same in a position's image."""
    for name, column in ours.items():
        if name not in (board, "mask") and not same_values(column, theirs[name]):
            raise SettingsError(
                f"algorithm.symmetries: only the board is mirrored, but `{name}` differs in a game's mirror image too. "
                "Make it a plane of the board, or leave `symmetries` out."
            )


def _holds(sandbox: Sandbox, start: Position, board: str, cells: Array, actions: Array) -> bool:
    """Returns false if the mirrored moves do not give the mirrored game.

    That cannot be told once chance has had a part, or if the start is not its own mirror image.
    """
    sight = sandbox.sight
    mirrored = np.argsort(actions).tolist()
    game = start.copy(sandbox.chance)
    image = start.copy(sandbox.chance)
    for moves in range(_LONGEST):
        ours = sight.columns([game])
        theirs = sight.columns([image])
        if not np.array_equal(ours[board].ravel()[cells], theirs[board].ravel()):
            return moves == 0
        legal = sight.legal(game)
        if sorted(mirrored[index] for index in legal) != sight.legal(image) or game.mover != image.mover:
            return False
        _refuse_other_parts(ours, theirs, board)
        index = random.choice(legal)
        game.move(sight.actions[index], sandbox.chance)
        image.move(sight.actions[mirrored[index]], sandbox.chance)
        if game.drew:
            break
        if not np.allclose(game.rewards, image.rewards) or game.is_over != image.is_over:
            return False
        if game.is_over:
            break
    return True


def refuse_false_symmetries(sandbox: Sandbox, positions: Sequence[Position], symmetries: Symmetries) -> None:
    """Raises if random games show that the env lacks one of the symmetries."""

    def try_all(roots: Sequence[Position]) -> None:
        for _ in range(_GAMES):
            start = roots[0].copy(sandbox.chance)
            start.restart(sandbox.chance)
            for name, cells, actions in zip(symmetries.names, symmetries.cells, symmetries.actions, strict=True):
                if not _holds(sandbox, start, symmetries.board, cells, actions):
                    raise SettingsError(
                        f"algorithm.symmetries: after {name}, the moves of a game did not give its mirror image. "
                        "Leave it out, or number the cells' actions row by row, as the observation has them."
                    )

    sandbox.run(try_all, positions, 0)
