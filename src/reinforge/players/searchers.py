"""The built-in players `mcts` and `minimax`, which are yardsticks for any env that can be copied."""

import re
from typing import Any

from reinforge.collect.player import AgentBatch
from reinforge.core.errors import SettingsError
from reinforge.players.seat import PlayerKind, Seat
from reinforge.search.mcts import MonteCarlo
from reinforge.search.minimax import Minimax
from reinforge.search.player import SeededPlayer
from reinforge.search.sandbox import Sandbox, positions_in
from reinforge.search.sight import Sight
from reinforge.spaces.leaves import Array, Arrays

_SEARCHES: dict[str, type[MonteCarlo | Minimax]] = {"mcts": MonteCarlo, "minimax": Minimax}


def is_searcher(given: Any) -> bool:
    """Returns whether it names a built-in search, alone or with its playouts or depth, as in `minimax:2`."""
    return isinstance(given, str) and bool(re.fullmatch(r"(mcts|minimax)(:[-.\d][\w.]*)?", given))


class Searcher(SeededPlayer):
    def __init__(self, given: str, seat: Seat) -> None:
        super().__init__(seat.seed)
        name, _, effort = given.partition(":")
        if effort and not (effort.isdecimal() and int(effort)):
            raise SettingsError(f"{seat.label}: `{name}` should be followed by a whole number from 1 up, not {effort}")
        kind = _SEARCHES[name]
        self._sandbox = Sandbox(Sight(seat.agent))
        self._search = kind(self._sandbox, int(effort or kind.default_effort))

    def act(self, agents: AgentBatch, columns: Arrays) -> list[Array]:
        indices = self._sandbox.run(self._search, positions_in(columns), self._next_seed())
        return [self._sandbox.sight.in_space[indices]]


SEARCHER = PlayerKind(is_searcher, Searcher)
