"""Shows progress: as a live bar on a terminal or in a notebook, and as plain lines elsewhere."""

import importlib
import logging
import sys
import time
from collections.abc import Mapping
from datetime import timedelta
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

from reinforge.core import markup
from reinforge.training.differences import Cost

logger = logging.getLogger("reinforge")

_SECONDS_BETWEEN_LINES = 10
_REDRAWS_A_SECOND = 4
# The first of these that an evaluation has is shown.
_EVALUATED = {
    "evaluation_return_vs_baseline": "return against baseline",
    "evaluation_vs_baseline": "score against baseline",
    "evaluation_return_vs_random": "return against random",
    "evaluation_vs_random": "score against random",
    "evaluation_score": "score",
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


def rounded(value: float) -> str:
    """Returns a score as text."""
    if abs(value) >= 10:
        return f"{value:,.1f}"
    return f"{value:,.3f}"


def _progress_of_learning(metrics: Mapping[str, Any]) -> str:
    """Describes the score in self-play, or else the return, or else the loss."""
    score = metrics.get("self_play/score")
    if score is not None:
        return f"score {score:.2f} against its snapshots, rating {metrics['self_play/rating']:.1f}"
    if metrics["episode_return"] is not None:
        return f"return {rounded(metrics['episode_return'])}"
    if "validation_loss" in metrics:
        return f"validation loss {metrics['validation_loss']:.3g}"
    if "updates" in metrics and "loss" in metrics:
        return f"loss {metrics['loss']:.3g}"
    return "no episode ended yet"


def _named(metrics: Mapping[str, Any], prefix: str) -> dict[str, float]:
    """Returns the metrics that have this prefix and a value, by the rest of their names."""
    found = {name.removeprefix(prefix): value for name, value in metrics.items() if name.startswith(prefix)}
    return {name: value for name, value in found.items() if value is not None}


def _against(baseline: str, gain: float, low: float | None, high: float | None) -> str:
    """Claims a lead only if its interval leaves out 0."""
    if low is None or high is None:
        return f"{gain:+,.{_decimals(gain)}f} against {baseline}"
    form = f",.{_decimals(max(abs(low), abs(high)))}f"
    if low > 0:
        return f"beats {baseline} by {gain:{form}} ({low:{form}} to {high:{form}})"
    if high < 0:
        return f"behind {baseline} by {-gain:{form}} ({-high:{form}} to {-low:{form}})"
    return f"level with {baseline}: {gain:+{form}} ({low:{form}} to {high:{form}})"


def _decimals(size: float) -> int:
    return 1 if abs(size) >= 2 else 3


def _spent(name: str, cost: Cost) -> str:
    if cost.is_over:
        standing = "over"
    elif cost.is_within:
        standing = "within"
    else:
        standing = "not surely within"
    return f"{name} {cost.mean:,.{_decimals(cost.mean)}f}, {standing} its limit of {cost.limit:,g}"


def comparisons(metrics: Mapping[str, Any]) -> list[str]:
    """Says how an evaluation compares with each baseline, and with each limit."""
    phrases = []
    for name, gain in _named(metrics, "evaluation_gain/").items():
        low = metrics.get(f"evaluation_gain_low/{name}")
        high = metrics.get(f"evaluation_gain_high/{name}")
        phrases.append(_against(name, gain, low, high))
    highs = _named(metrics, "evaluation_cost_high/")
    for name, mean in _named(metrics, "evaluation_cost/").items():
        phrases.append(_spent(name, Cost(mean, highs.get(name, mean), metrics[f"evaluation_limit/{name}"])))
    return phrases


def _describe(metrics: Mapping[str, Any], total: int) -> str:
    steps = metrics["steps"]
    speed = metrics["steps_per_second"]
    seconds_a_step = 1 / max(speed, 1e-3) + metrics.get("evaluate_seconds", 0) / max(steps, 1)
    left = timedelta(seconds=round(max(total - steps, 0) * seconds_a_step))
    outcome = _progress_of_learning(metrics)
    for name, label in _EVALUATED.items():
        if name in metrics:
            outcome += f", {label} {rounded(metrics[name])}"
            break
    outcome = ", ".join([outcome, *comparisons(metrics)])
    pace = f"{speed:,.0f} steps/s"
    if "tokens_per_second" in metrics:
        pace = f"{metrics['tokens_per_second']:,.0f} tokens/s"
    return f"{steps:,}/{max(total, steps):,} steps, {pace}, {left} left, {outcome}"


class _TerminalBar:
    def __init__(self, console: Console, steps: int, total: int) -> None:
        # The text holds users' names, so it is no markup. It wraps, since its end matters most.
        text = TextColumn("{task.description}", markup=False, table_column=Column(ratio=5))
        self._progress = Progress(
            BarColumn(bar_width=None, table_column=Column(ratio=1)),
            text,
            console=console,
            refresh_per_second=_REDRAWS_A_SECOND,
            expand=True,
            redirect_stdout=False,
        )
        self._task = self._progress.add_task("starting", total=total, completed=steps)
        self._progress.start()

    def update(self, steps: int, text: str) -> None:
        self._progress.update(self._task, completed=steps, description=text)

    def stop(self) -> None:
        self._progress.stop()


class _NotebookBar:
    """Redraws one output of the cell. Rich's own bar would need ipywidgets."""

    def __init__(self, steps: int, total: int) -> None:
        self._total = total
        self._latest = steps, "starting"
        self._drawn_at = 0.0
        self._output = importlib.import_module("IPython.display").display(self._content(), raw=True, display_id=True)

    def _content(self) -> dict[str, str]:
        steps, text = self._latest
        bar = markup.tag("progress", value=steps, max=self._total, style="width:100%")
        return {"text/html": markup.block(bar, text), "text/plain": text}

    def _draw(self) -> None:
        self._output.update(self._content(), raw=True)
        self._drawn_at = time.monotonic()

    def update(self, steps: int, text: str) -> None:
        self._latest = steps, text
        if time.monotonic() - self._drawn_at >= 1 / _REDRAWS_A_SECOND:
            self._draw()

    def stop(self) -> None:
        self._draw()


class Display:
    """Shows each row of metrics inside `with`. Without a bar, it prints a line at most every ten seconds."""

    def __init__(self, steps: int, total: int) -> None:
        self._start = steps
        self._total = total
        self._unshown: Mapping[str, Any] | None = None
        self._evaluated: dict[str, Any] = {}
        self._shown_at = time.monotonic()
        self._bar: _TerminalBar | _NotebookBar | None = None

    def __enter__(self) -> Self:
        console = Console(stderr=True)
        if logger.isEnabledFor(logging.INFO):
            if console.is_jupyter:
                self._bar = _NotebookBar(self._start, self._total)
            elif console.is_terminal:
                self._bar = _TerminalBar(console, self._start, self._total)
        return self

    def show(self, metrics: Mapping[str, Any]) -> None:
        evaluated = {name: value for name, value in metrics.items() if name.startswith("evaluation_")}
        self._evaluated = evaluated or self._evaluated
        metrics = {**metrics, **self._evaluated}
        if self._bar:
            self._bar.update(metrics["steps"], _describe(metrics, self._total))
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
