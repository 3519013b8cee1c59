"""Notices when an env changes its action space, for which the policy was built."""

from typing import Any

from gymnasium import spaces

from reinforge.spaces import SpaceViolation


def _fingerprint(space: Any) -> Any:
    """Returns all that decides a space's members. Comparing Boxes themselves is too slow to do for each episode."""
    if isinstance(space, spaces.Discrete):
        return space.n, space.start
    if isinstance(space, spaces.Box):
        return space.shape, space.low.tobytes(), space.high.tobytes()
    if isinstance(space, spaces.MultiDiscrete):
        return space.nvec.tobytes(), space.start.tobytes()
    if isinstance(space, spaces.Dict):
        return {key: _fingerprint(child) for key, child in space.items()}
    if isinstance(space, spaces.Tuple):
        return [_fingerprint(child) for child in space]
    return getattr(space, "shape", None)


class FixedActionSpace:
    """An action space as it was at the first reset."""

    def __init__(self, space: Any) -> None:
        self._fingerprint = _fingerprint(space)
        self._text = str(space)

    def check(self, space: Any) -> None:
        """Raises if this space has other members than the first one had."""
        if _fingerprint(space) != self._fingerprint:
            raise SpaceViolation(
                f"action_space has changed from {self._text} to {space}, but a policy has one action space. Declare "
                "the largest, and mark the legal actions with info['action_mask'] or scale the action in the env"
            )
