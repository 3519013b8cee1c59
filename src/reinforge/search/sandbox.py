"""The place where any kind of search steps its copies: with chance of its own, and only after an audit."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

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

    def audit(self, position: Position) -> None:
        """Raises if search in this position's env would be wrong or would cheat. The env is tried only once."""
        if not self._is_audited:
            self._call(0, Audit(self.sight, self.chance, self._knows_seat).run, position)
            self._is_audited = True

    def run(self, search: Callable[[Sequence[Position]], Result], roots: Sequence[Position], seed: int) -> Result:
        """Returns what the search makes of these positions. The seed decides all chance in their copies."""
        self.audit(roots[0])
        return self._call(seed, search, roots)

    def _call(self, seed: int, function: Callable[[Any], Result], argument: Any) -> Result:
        try:
            return self.chance.call(seed, function, argument)
        except ReinforgeError:
            raise
        except SpaceViolation as error:
            raise EnvError(f"in a copy of the env that search stepped, {error}.") from None
        except Exception as error:
            raise EnvError(f"a copy of the env that search stepped raised {type(error).__name__}: {error}") from error
