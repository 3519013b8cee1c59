"""The place where any kind of search steps its copies: with chance of its own, and only after an audit."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from reinforge.core.errors import EnvError, ReinforgeError
from reinforge.envs.positions import Chance, Position, Unsearchable
from reinforge.envs.positions.position import WITHOUT_SEARCH
from reinforge.search.audit import Audit
from reinforge.search.sight import Sight
from reinforge.spaces import SpaceViolation
from reinforge.spaces.leaves import Arrays
from reinforge.spaces.search_columns import POSITION

Result = TypeVar("Result")


def positions_in(columns: Arrays) -> list[Position]:
    """Returns the position of each of an adapter's rows."""
    if POSITION not in columns:
        raise Unsearchable(
            "search needs envs that it can copy one by one, and a vector env or an external one is none. Give the "
            f"single env, or write it as a TensorEnv. {WITHOUT_SEARCH}"
        )
    positions: list[Position] = columns[POSITION].tolist()
    return positions


class Sandbox:
    def __init__(self, sight: Sight, knows_seat: bool = True) -> None:
        """Without `knows_seat`, the observation alone must tell the mover how it stands."""
        self._knows_seat = knows_seat
        self.sight = sight
        self.chance = Chance()
        self._is_audited = False

    def run(self, search: Callable[[Sequence[Position]], Result], roots: Sequence[Position], seed: int) -> Result:
        """Returns what the search makes of these positions. The seed decides all chance in their copies."""
        try:
            if not self._is_audited:
                self.chance.call(0, Audit(self.sight, self.chance, self._knows_seat).run, roots[0])
                self._is_audited = True
            return self.chance.call(seed, search, roots)
        except ReinforgeError:
            raise
        except SpaceViolation as error:
            raise EnvError(f"in a copy of the env that search stepped, {error}.") from None
        except Exception as error:
            raise EnvError(f"a copy of the env that search stepped raised {type(error).__name__}: {error}") from error
