"""The columns that an adapter makes of its envs' infos, for constraints and for players."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from reinforge.envs.infos import Numbers
from reinforge.spaces.leaves import Arrays
from reinforge.spaces.step_infos import GIVEN, SPENT


@dataclass(frozen=True)
class InfoColumns:
    """Says which of them a run needs. A method reads its argument only if its column is among those."""

    costs: tuple[str, ...] = ()
    """The numbers that constraints limit."""
    for_players: bool = False

    def __bool__(self) -> bool:
        return bool(self.costs or self.for_players)

    def spent(self, totals: Iterable[Numbers]) -> Arrays:
        """Returns the column `SPENT`, given each row's totals so far."""
        if not self.costs:
            return {}
        sums = [own.get(name, 0.0) for own in totals for name in self.costs]
        return {SPENT: np.array(sums).reshape(-1, len(self.costs))}

    def given(self, infos: Iterable[Any]) -> Arrays:
        """Returns the column `GIVEN`, given each row's info."""
        if not self.for_players:
            return {}
        return {GIVEN: np.fromiter(infos, object)}


def storable_columns(columns: Arrays) -> Arrays:
    """Returns the columns that a checkpoint can hold. Replaying the episode brings the infos back."""
    return {name: column for name, column in columns.items() if name != GIVEN}
