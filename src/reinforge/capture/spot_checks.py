"""When a recording is checked against eager PyTorch."""

from dataclasses import dataclass, field
from time import perf_counter

# The gap between checks stops growing once it lasts this many times as long as a check.
_GAP_PER_CHECK = 300


@dataclass(slots=True, kw_only=True)
class SpotChecked:
    """A recording that counts its replays down to the next check."""

    countdown: int = 1
    gap: int = 1
    mismatches: int = 0
    checked_at: float = field(default_factory=perf_counter)

    @property
    def unchecked(self) -> int:
        """The number of replays before the next one that must be checked. After a failed check, that is none."""
        return max(self.countdown - 1, 0)

    def note_check(self, differs: bool) -> None:
        """Counts the checks in a row whose results differed."""
        self.mismatches = self.mismatches + 1 if differs else 0

    def plan_next(self, started: float, growth: int) -> None:
        """Sets the countdown after a check that began at `started` and has passed."""
        now = perf_counter()
        if started - self.checked_at < _GAP_PER_CHECK * (now - started):
            self.gap *= growth
        self.countdown = self.gap
        self.checked_at = now
