"""Keep using the fastest of several ways to compute the same thing."""

from collections.abc import Callable
from time import perf_counter

_LAP_CALLS, _LAP_SECONDS = 16, 0.02
# A slower way is tried again once the others have run for this many times what the trial would lose.
_PATIENCE = 100
# How much of the past each lap keeps, so that one hiccup does not unseat the fastest way.
_MEMORY = 0.9


class Autotuner:
    """Threads pay on an idle machine and cost dearly on a busy one, and that changes while a program runs."""

    def __init__(self, *runners: Callable[[], None]) -> None:
        self._runners = runners
        self._current = 0
        self._pace = [0.0] * len(runners)
        self._rested = [0.0] * len(runners)
        self._calls, self._lap = 0, 0.0
        self._past_calls = self._past_seconds = 0.0

    def run(self) -> None:
        start = perf_counter()
        self._runners[self._current]()
        self._lap += perf_counter() - start
        self._calls += 1
        if self._calls == _LAP_CALLS or self._lap > _LAP_SECONDS:
            self._finish_lap()

    def _finish_lap(self) -> None:
        self._past_calls = _MEMORY * self._past_calls + self._calls
        self._past_seconds = _MEMORY * self._past_seconds + self._lap
        self._pace[self._current] = self._past_seconds / self._past_calls
        self._rested = [rested + self._lap for rested in self._rested]
        self._rested[self._current] = 0.0
        self._calls, self._lap = 0, 0.0

        best = min(self._pace)
        choice = self._pace.index(best)
        for runner, pace in enumerate(self._pace):
            trial_calls = min(_LAP_CALLS, 1 + _LAP_SECONDS / max(pace, 1e-9))
            if pace > best and self._rested[runner] > _PATIENCE * trial_calls * (pace - best):
                choice = runner
        if choice != self._current:
            self._current = choice
            self._past_calls = self._past_seconds = 0.0
