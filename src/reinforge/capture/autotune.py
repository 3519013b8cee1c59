"""Times several ways to compute the same thing, and keeps using the fastest."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import median
from time import perf_counter

_LAP_CALLS = 16
_LAP_SECONDS = 0.02
# A slower way is tried again once the others have run for this many times as long as the trial would waste.
_PATIENCE = 100
# The weight that earlier timings keep after each lap, so that one slow lap does not displace the fastest way.
_MEMORY = 0.9
_SWITCH_LAP_SECONDS = 0.2
_FEWEST_LAPS = 3
_TRIALS_KEPT = 5


class Autotuner:
    """Chooses whichever of several equivalent ways is the fastest at present.

    Threads help on an idle machine and hurt badly on a busy one, and the load changes while a program runs. So calls
    are timed in short laps, and the slower ways are tried again from time to time.
    """

    only_last = False
    """Whether every autotuner takes just its last way, which for a tape is the one without threads."""

    def __init__(self, ways: int) -> None:
        self._current = 0
        self._seconds_per_call = [0.0] * ways
        self._idle_seconds = [0.0] * ways
        self._calls = 0
        self._lap = 0.0
        self._past_calls = self._past_seconds = 0.0

    def run(self, times: int, repeat: Callable[[int, int], None]) -> None:
        """Makes this many calls, through `repeat(way, calls)`."""
        if self.only_last:
            repeat(len(self._seconds_per_call) - 1, times)
            return
        while times:
            calls = min(times, self._left_in_lap())
            start = perf_counter()
            repeat(self._current, calls)
            self._lap += perf_counter() - start
            self._calls += calls
            times -= calls
            if self._calls == _LAP_CALLS or self._lap > _LAP_SECONDS:
                self._finish_lap()

    def _left_in_lap(self) -> int:
        seconds = self._lap / self._calls if self._calls else self._seconds_per_call[self._current]
        if not seconds:
            return 1
        return min(_LAP_CALLS - self._calls, 1 + int((_LAP_SECONDS - self._lap) / seconds))

    def _finish_lap(self) -> None:
        self._past_calls = _MEMORY * self._past_calls + self._calls
        self._past_seconds = _MEMORY * self._past_seconds + self._lap
        self._seconds_per_call[self._current] = self._past_seconds / self._past_calls
        self._idle_seconds = [idle + self._lap for idle in self._idle_seconds]
        self._idle_seconds[self._current] = 0.0
        self._calls = 0
        self._lap = 0.0

        best = min(self._seconds_per_call)
        choice = self._seconds_per_call.index(best)
        for index, seconds in enumerate(self._seconds_per_call):
            trial_calls = min(_LAP_CALLS, 1 + _LAP_SECONDS / max(seconds, 1e-9))
            if seconds > best and self._idle_seconds[index] > _PATIENCE * trial_calls * (seconds - best):
                choice = index
        if choice != self._current:
            self._current = choice
            self._past_calls = self._past_seconds = 0.0


class ThreadSwitch:
    """Keeps all tapes on one thread while that makes the iterations of a program faster.

    Threads can speed a tape up and yet slow the program down: an idle one spins for milliseconds, and may share a
    physical core with the thread that runs Python. So whole iterations are timed, with threads and without.
    """

    def __init__(self) -> None:
        self._is_on = True
        self._lap: list[float] = []
        self._laps_to_trial = _FEWEST_LAPS
        self._to_beat: float | None = None
        self._gains: deque[float] = deque(maxlen=_TRIALS_KEPT)
        """What threads gained in each of the last trials, as the logarithm of a ratio."""

    @contextmanager
    def iteration(self) -> Iterator[None]:
        """Times the body as one iteration, with threads on or off for its tapes."""
        Autotuner.only_last = not self._is_on
        start = perf_counter()
        try:
            yield
        finally:
            Autotuner.only_last = False
        self._lap.append(perf_counter() - start)
        if self._lap[-1] * len(self._lap) > _SWITCH_LAP_SECONDS:
            self._finish_lap()

    def _finish_lap(self) -> None:
        # The median leaves out the iterations that record or check a tape.
        seconds = median(self._lap)
        is_short = len(self._lap) > 2
        self._lap = []
        if self._to_beat is not None:
            gain = math.log(self._to_beat / seconds)
            self._gains.append(gain if self._is_on else -gain)
            # A machine's speed drifts, so the last few trials decide together. The next comes later the more time it
            # would waste, but soon while there have been only a few.
            gain = median(self._gains)
            wait = _PATIENCE * min(abs(gain), 1) * (len(self._gains) / _TRIALS_KEPT) ** 2
            self._is_on = gain > 0
            self._laps_to_trial = max(_FEWEST_LAPS, round(wait))
            self._to_beat = None
        elif self._laps_to_trial > 1:
            self._laps_to_trial -= 1
        # Spinning is no matter in a long iteration, so threads then stay on.
        elif is_short or not self._is_on:
            self._is_on = not self._is_on
            self._to_beat = seconds
