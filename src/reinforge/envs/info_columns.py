"""The columns that an adapter makes of its envs' infos, for constraints and for players."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from reinforge.envs.infos import Numbers
from reinforge.spaces.leaves import Arrays
from reinforge.spaces.search_columns import POSITION
from reinforge.spaces.step_infos import GIVEN, SPENT
from reinforge.spaces.values import as_numbers
from reinforge.spaces.violation import SpaceViolation


def _values_named(name: str, info: Any) -> Iterator[Any]:
    """Yields what an info holds under a name such as `limits/heat`, be it one key or several."""
    if isinstance(info, Mapping):
        if info.get(name) is not None:
            yield info[name]
        first, slash, rest = name.partition("/")
        if slash:
            yield from _values_named(rest, info.get(first))
        # A vector env that resets in the same step moves the last step's info here.
        if "final_info" in info:
            yield from _values_named(name, info["final_info"])


@dataclass(frozen=True)
class InfoColumns:
    """Says which of them a run needs. A method reads its argument only if its column is among those."""

    costs: tuple[str, ...] = ()
    """The numbers that constraints limit."""
    for_players: bool = False
    for_search: bool = False
    """Whether rows hold their positions too, if the env's API has any."""

    def __bool__(self) -> bool:
        return bool(self.costs or self.for_players or self.for_search)

    def check(self, info: Any) -> None:
        """Raises if a cost in the info of one step, or of a batch, is not finite. A sum would pass over it."""
        for name in self.costs:
            for value in _values_named(name, info):
                numbers = as_numbers(value)
                if numbers is not None and not np.isfinite(numbers).all():
                    raise SpaceViolation(f"the cost '{name}' in its info is {value!r:.80}, which no limit can hold")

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
    """Returns the columns that a checkpoint can hold. Replaying the episode brings the others back."""
    return {name: column for name, column in columns.items() if name not in (GIVEN, POSITION)}
