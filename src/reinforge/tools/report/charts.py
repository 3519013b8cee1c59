"""The report's figures."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator
from scipy import stats

from reinforge.envs.infos import COST
from reinforge.spaces.leaves import Array
from reinforge.tools.report.groups import Group

COLOURS = ["#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd", "#8c564b", "#e377c2", "#7f7f7f", "#bcbd22", "#17becf"]
# Users' text is never parsed as mathematics, and stays text in SVG.
STYLE = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "font.size": 10,
    "axes.titlesize": 11,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.alpha": 0.25,
}
_WIDTH = 11
ESTIMATE = "evaluation_estimate"
BESIDE_ESTIMATE = {f"{ESTIMATE}_low": ":", f"{ESTIMATE}_high": ":", "evaluation_logged_return": "--"}
"""These metrics are drawn in the estimate's chart, each in its style of line."""
_VERSUS = {
    "evaluation_vs_": ("share of wins, a draw as half", 0.5),
    "evaluation_return_vs_": ("mean return of a game", 0),
}
"""For results against opponents: what they measure, and their value in an even match."""


def half_interval(values: Array) -> Array:
    """Returns half the width of the 95% Student's t interval for the mean over the first axis."""
    if len(values) < 2:
        return np.zeros(values.shape[1:])
    return np.asarray(stats.t.ppf(0.975, len(values) - 1) * values.std(0, ddof=1) / math.sqrt(len(values)))


def draw_curve(axes: Axes, steps: Array, values: Array, colour: str) -> None:
    """Draws the mean of values [runs, steps], with a band for its 95% interval."""
    mean = values.mean(0)
    reach = half_interval(values)
    axes.plot(steps, mean, color=colour, linewidth=1.6, marker="o" if len(steps) < 25 else "", markersize=3)
    # The band does not count toward the axis limits, since with few seeds it is wide enough to flatten the curves.
    axes.update_datalim(np.stack([np.tile(steps, len(values)), values.ravel()], 1))
    limits = axes.dataLim.frozen()
    axes.fill_between(steps, mean - reach, mean + reach, color=colour, alpha=0.16, linewidth=0)
    axes.dataLim.set(limits)
    axes.autoscale_view()
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.xaxis.set_major_locator(MaxNLocator(5))


def _draw_beside_estimate(axes: Axes, group: Group, colour: str) -> None:
    axes.set_title(f"{ESTIMATE}\ndotted: its 95% interval; dashed: the logged return")
    for name, style in BESIDE_ESTIMATE.items():
        curves = group.curves(name)
        if curves:
            marker = "_" if len(curves[0]) < 2 else ""
            axes.plot(curves[0], curves[1].mean(0), color=colour, linestyle=style, linewidth=1.1, marker=marker)


def _meaning_of_info(name: str) -> str | None:
    """Says whether a number from the infos is a final value or a sum, which must not be taken for each other."""
    kind, _, key = name.removeprefix("evaluation_").partition("/")
    if kind == "info_total" or (kind, key) == ("info", COST):
        return "summed over an episode"
    if kind == "info":
        return "at an episode's last step"
    return None


def panels(groups: Sequence[Group], names: Sequence[str], columns: int, height: float, legend: bool = False) -> Figure:
    """Returns a grid with a chart for each metric and a curve for each group. `height` is a row's, in inches."""
    columns = min(columns, len(names))
    rows = math.ceil(len(names) / columns)
    legend_height = 0.25 * len(groups) if legend else 0
    figure = Figure((_WIDTH, rows * height + legend_height), layout="constrained")
    for index, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, columns, index, title=name, xlabel="steps")
        reading = _meaning_of_info(name)
        if reading:
            axes.set_title(f"{name}\n{reading}")
        for prefix, (meaning, even) in _VERSUS.items():
            if name.startswith(prefix):
                axes.set_title(f"{name}\n{meaning}; dashed: an even match")
                axes.axhline(even, color="grey", linestyle="--", linewidth=1)
        for group, colour in zip(groups, COLOURS, strict=False):
            curves = group.curves(name)
            if curves:
                draw_curve(axes, *curves, colour)
            if curves and name == ESTIMATE:
                _draw_beside_estimate(axes, group, colour)
    if legend:
        lines = [Line2D([], [], color=colour) for colour in COLOURS[: len(groups)]]
        labels = []
        for group in groups:
            if len(group.paths) > 1:
                labels.append(f"{group.label} ({len(group.paths)} seeds)")
            else:
                labels.append(group.label)
        figure.legend(lines, labels, loc="outside lower center", frameon=False)
    return figure


def time_bars(groups: Sequence[Group]) -> Figure:
    """Returns a bar for each group, with the seconds that a run spent on collecting and on updating."""
    figure = Figure((_WIDTH, 1 + 0.35 * len(groups)), layout="constrained")
    axes = figure.add_subplot(xlabel="seconds for each run")
    left = np.zeros(len(groups))
    for name, label, colour in (
        ("collect_seconds", "collecting", "#5b7f95"),
        ("update_seconds", "updating", "#e0a458"),
    ):
        seconds = np.array([np.mean(group.last(name) or [0]) for group in groups])
        axes.barh(range(len(groups)), seconds, 0.6, left, label=label, color=colour)
        left += seconds
    axes.set_yticks(range(len(groups)), [group.label[:70] for group in groups])
    axes.invert_yaxis()
    axes.grid(False, axis="y")
    figure.legend(loc="outside right upper", frameon=False)
    return figure
