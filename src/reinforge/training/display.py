"""Shows progress: as a live bar on a terminal, and as plain lines elsewhere."""

import logging
import sys
import time
from collections.abc import Mapping
from datetime import timedelta
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

logger = logging.getLogger("reinforge")

_SECONDS_BETWEEN_LINES = 10
# The first of these that an evaluation has is shown.
_EVALUATED = {
    "evaluation_return_vs_random": "return against random",
    "evaluation_vs_random": "score against random",
    "evaluation_return": "evaluation",
}


class _Stderr(logging.Handler):
    """Looks up stderr for each message, as the live bar replaces it to print above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        # An application that set up logging for itself gets the messages there instead.
        if not logging.getLogger().handlers and len(logger.handlers) == 1:
            prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
            print(prefix + self.format(record), file=sys.stderr)


def show_messages(level: str) -> None:
    logger.setLevel(level.upper())
    if not logger.handlers:
        logger.addHandler(_Stderr())


def _rounded(value: float) -> str:
    return f"{value:,.{1 if abs(value) >= 10 else 3}f}"


def _describe(metrics: Mapping[str, Any], total: int) -> str:
    steps, speed, earned = metrics["steps"], metrics["steps_per_second"], metrics["episode_return"]
    left = timedelta(seconds=round(max(total - steps, 0) / max(speed, 1e-3)))
    outcome = "no episode ended yet" if earned is None else f"return {_rounded(earned)}"
    if earned is None and (
        loss := metrics.get("validation_loss", metrics.get("loss") if "updates" in metrics else None)
    ):
        outcome = f"{'validation ' * ('validation_loss' in metrics)}loss {loss:.3g}"
    if (score := metrics.get("self_play/score")) is not None:
        outcome = f"score {score:.2f} against its snapshots, rating {metrics['self_play/rating']:.1f}"
    if name := next((it for it in _EVALUATED if it in metrics), None):
        outcome += f", {_EVALUATED[name]} {_rounded(metrics[name])}"
    return f"{steps:,}/{max(total, steps):,} steps, {speed:,.0f} steps/s, {left} left, {outcome}"


class Display:
    def __init__(self, steps: int, total: int) -> None:
        self._total = total
        self._unshown: Mapping[str, Any] | None = None
        self._evaluated: dict[str, float] = {}
        self._shown_at = time.monotonic()
        self._bar: Progress | None = None
        console = Console(stderr=True)
        if console.is_terminal and logger.isEnabledFor(logging.INFO):
            columns = BarColumn(bar_width=None), TextColumn("{task.description}")
            self._bar = Progress(*columns, console=console, refresh_per_second=4, expand=True, redirect_stdout=False)
            self._task = self._bar.add_task("starting", total=total, completed=steps)

    def __enter__(self) -> Self:
        if self._bar:
            self._bar.start()
        return self

    def show(self, metrics: Mapping[str, Any]) -> None:
        self._evaluated |= {name: metrics[name] for name in _EVALUATED if name in metrics}
        metrics = {**metrics, **self._evaluated}
        if self._bar:
            self._bar.update(self._task, completed=metrics["steps"], description=_describe(metrics, self._total))
            return
        self._unshown = metrics
        if time.monotonic() - self._shown_at >= _SECONDS_BETWEEN_LINES:
            self._print_line()

    def _print_line(self) -> None:
        if self._unshown:
            logger.info(_describe(self._unshown, self._total))
        self._unshown, self._shown_at = None, time.monotonic()

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()
        self._print_line()
