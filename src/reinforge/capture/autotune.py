"""Times several ways to compute the same thing, and keeps using the fastest."""

from collections.abc import Callable
from time import perf_counter

_LAP_CALLS, _LAP_SECONDS = 16, 0.02
# A slower way is tried again once the others have run for this many times as long as the trial would waste.
_PATIENCE = 100
# The weight that earlier timings keep after each lap, so that one slow lap does not displace the fastest way.
_MEMORY = 0.9


class Autotuner:
    """Runs whichever of several equivalent functions is the fastest at present.

    Threads help on an idle machine and hurt badly on a busy one, and the load changes while a program runs. So calls
    are timed in short laps, and the slower functions are tried again from time to time.
    """

    def __init__(self, *functions: Callable[[], None]) -> None:
        self._functions = functions
        self._current = 0
        self._seconds_per_call = [0.0] * len(functions)
        self._idle_seconds = [0.0] * len(functions)
        self._calls, self._lap = 0, 0.0
        self._past_calls = self._past_seconds = 0.0

    def run(self) -> None:
        start = perf_counter()
        self._functions[self._current]()
        self._lap += perf_counter() - start
        self._calls += 1
        if self._calls == _LAP_CALLS or self._lap > _LAP_SECONDS:
            self._finish_lap()

    def _finish_lap(self) -> None:
        self._past_calls = _MEMORY * self._past_calls + self._calls
        self._past_seconds = _MEMORY * self._past_seconds + self._lap
        self._seconds_per_call[self._current] = self._past_seconds / self._past_calls
        self._idle_seconds = [idle + self._lap for idle in self._idle_seconds]
        self._idle_seconds[self._current] = 0.0
        self._calls, self._lap = 0, 0.0

        best = min(self._seconds_per_call)
        choice = self._seconds_per_call.index(best)
        for index, seconds in enumerate(self._seconds_per_call):
            trial_calls = min(_LAP_CALLS, 1 + _LAP_SECONDS / max(seconds, 1e-9))
            if seconds > best and self._idle_seconds[index] > _PATIENCE * trial_calls * (seconds - best):
                choice = index
        if choice != self._current:
            self._current = choice
            self._past_calls = self._past_seconds = 0.0
