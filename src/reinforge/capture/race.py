"""Keep using the faster of two ways to compute the same thing."""

from collections.abc import Callable
from time import perf_counter

_LAP_CALLS, _LAP_SECONDS = 16, 0.02
# The slower way is tried again once the faster has run for this many times what the trial would lose.
_PATIENCE = 100
# How much of the past each lap keeps, so that one hiccup does not unseat the faster way.
_MEMORY = 0.9


class Race:
    """Threads pay on an idle machine and cost dearly on a busy one, and that changes while a program runs."""

    def __init__(self, first: Callable[[], None], second: Callable[[], None]) -> None:
        self._runners = first, second
        self._current = 0
        self._pace = [0.0, 0.0]
        self._calls, self._lap = 0, 0.0
        self._past_calls = self._past_seconds = self._since_switch = 0.0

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
        pace = self._pace[self._current] = self._past_seconds / self._past_calls
        rival = self._pace[1 - self._current]
        self._since_switch += self._lap
        trial_calls = min(_LAP_CALLS, 1 + _LAP_SECONDS / max(rival, 1e-9))
        self._calls, self._lap = 0, 0.0
        if self._since_switch > _PATIENCE * trial_calls * (rival - pace):
            self._current = 1 - self._current
            self._past_calls = self._past_seconds = self._since_switch = 0.0
