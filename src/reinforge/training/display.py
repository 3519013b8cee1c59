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
            prefix = ""
            if record.levelno >= logging.WARNING:
                prefix = f"{record.levelname.lower()}: "
            print(prefix + self.format(record), file=sys.stderr)


def show_messages(level: str) -> None:
    """Prints the library's messages from this level up, unless the application has set up logging itself."""
    logger.setLevel(level.upper())
    if not logger.handlers:
        logger.addHandler(_Stderr())


def _rounded(value: float) -> str:
    if abs(value) >= 10:
        return f"{value:,.1f}"
    return f"{value:,.3f}"


def _progress_of_learning(metrics: Mapping[str, Any]) -> str:
    """Describes the score in self-play, or else the return, or else the loss."""
    score = metrics.get("self_play/score")
    if score is not None:
        return f"score {score:.2f} against its snapshots, rating {metrics['self_play/rating']:.1f}"
    if metrics["episode_return"] is not None:
        return f"return {_rounded(metrics['episode_return'])}"
    if "validation_loss" in metrics:
        return f"validation loss {metrics['validation_loss']:.3g}"
    if "updates" in metrics and "loss" in metrics:
        return f"loss {metrics['loss']:.3g}"
    return "no episode ended yet"


def _describe(metrics: Mapping[str, Any], total: int) -> str:
    steps = metrics["steps"]
    speed = metrics["steps_per_second"]
    left = timedelta(seconds=round(max(total - steps, 0) / max(speed, 1e-3)))
    outcome = _progress_of_learning(metrics)
    for name, label in _EVALUATED.items():
        if name in metrics:
            outcome += f", {label} {_rounded(metrics[name])}"
            break
    return f"{steps:,}/{max(total, steps):,} steps, {speed:,.0f} steps/s, {left} left, {outcome}"


class Display:
    """Shows each row of metrics inside `with`. Without a terminal, it prints a line at most every ten seconds."""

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
        self._unshown = None
        self._shown_at = time.monotonic()

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()
        self._print_line()
