"""Draws the figures of a comparison."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from reinforge.core.markup import shortened
from reinforge.tools.compare.outcomes import Outcomes
from reinforge.tools.compare.trace import EARNED, Trace

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def differences(figure: "Figure", found: Outcomes) -> None:
    """Draws each lead with its interval, in green if it is clear."""
    pairs = found.pairs
    figure.set_size_inches(10, 0.9 + 0.4 * len(pairs))
    axes = figure.add_subplot(xlabel=f"lead in {found.score_name} per episode, with its 95% interval")
    for row, pair in enumerate(pairs):
        lead = found.difference(*pair)
        colour = "#2a7f46" if lead.interval[0] > 0 else "#777777"
        axes.plot(lead.interval, [row, row], color=colour, linewidth=2.5)
        axes.plot(lead.mean, row, "o", color=colour, markersize=8)
    axes.axvline(0, color="black", linestyle="--", linewidth=1)
    axes.set_yticks(range(len(pairs)), [" against ".join(map(shortened, pair)) for pair in pairs])
    axes.set_ylim(len(pairs) - 0.5, -0.5)


def side_by_side(figure: "Figure", traces: Mapping[str, Trace]) -> None:
    """Draws a column for each player and a row for each signal. A row has one scale."""
    names = list(next(iter(traces.values())).signals)
    figure.set_size_inches(10, 0.7 + 0.95 * len(names))
    grid = figure.subplots(len(names), len(traces), sharex=True, sharey="row", squeeze=False)
    for column, (player, trace) in enumerate(traces.items()):
        grid[0, column].set_title(shortened(player))
        grid[-1, column].set_xlabel("step")
        grid[-1, column].locator_params("x", integer=True)
        for axes, name in zip(grid[:, column], names, strict=True):
            values = trace.signals.get(name, ())
            # An action holds until the next step.
            is_held = name in trace.discrete or name.startswith("action")
            axes.plot(
                values,
                color=f"C{column}",
                linewidth=2 if name == EARNED else 1.2,
                drawstyle="steps-post" if is_held else "default",
                marker="." if len(values) < 25 else "",
            )
            axes.grid(alpha=0.25)
            if name in trace.discrete:
                axes.locator_params("y", integer=True, min_n_ticks=1)
    for axes, name in zip(grid[:, 0], names, strict=True):
        axes.set_ylabel("\n".join(map(shortened, name.split("/", 1))), rotation=0, ha="right", va="center")
    figure.align_ylabels()
