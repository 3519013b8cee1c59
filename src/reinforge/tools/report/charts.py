"""The report's figures."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from reinforge.envs.infos import COST
from reinforge.spaces.leaves import Array
from reinforge.tools.report.groups import Group, half_interval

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
_BASELINE = "evaluation_baseline/"
GAIN = "evaluation_gain/"
COST_OF = "evaluation_cost/"
_BESIDE_GAIN = {"evaluation_gain_low/": ":", "evaluation_gain_high/": ":"}
_BESIDE_COST = {"evaluation_cost_high/": ":", "evaluation_limit/": "--"}
COMPANIONS = (*BESIDE_ESTIMATE, _BASELINE, *_BESIDE_GAIN, *_BESIDE_COST)
"""The beginnings of the names of the metrics that have no chart of their own."""
_VERSUS = {
    "evaluation_vs_": ("share of wins, a draw as half", 0.5),
    "evaluation_return_vs_": ("mean return of a game", 0),
}
"""For results against opponents: what they measure, and their value in an even match."""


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


def _companions(name: str, group: Group) -> tuple[str, dict[str, str]]:
    """Returns a caption for the further lines in a metric's chart, and their metrics, each with its style of line."""
    own = name.partition("/")[2]
    if name == ESTIMATE:
        return "dotted: its 95% interval; dashed: the logged return", BESIDE_ESTIMATE
    if name.startswith(GAIN):
        caption = "above 0 beats the baseline"
        # The band over seeds is the interval of several runs. The mean of their own intervals is none.
        if len(group.paths) > 1:
            return caption, {}
        return f"{caption}; dotted: 95% interval", {prefix + own: style for prefix, style in _BESIDE_GAIN.items()}
    if name.startswith(COST_OF):
        lines = {prefix + own: style for prefix, style in _BESIDE_COST.items()}
        return "dashed: its limit; dotted: its upper confidence bound", lines
    # With a metric, a baseline's score is that number and no return.
    if name == ("evaluation_score" if group.series("evaluation_score") else "evaluation_return"):
        baselines = {other: "--" for other in group.names if other.startswith(_BASELINE)}
        return "dashed: the baseline" if baselines else "", baselines
    return "", {}


def _draw_companions(axes: Axes, name: str, group: Group, colour: str) -> None:
    caption, lines = _companions(name, group)
    if caption:
        axes.set_title(f"{name}\n{caption}")
    labelled = {text.get_text() for text in axes.texts}
    for other, style in lines.items():
        curves = group.curves(other)
        if not curves:
            continue
        steps = curves[0]
        mean = curves[1].mean(0)
        axes.plot(steps, mean, color=colour, linestyle=style, linewidth=1.1, marker="_" if len(steps) < 2 else "")
        baseline = other.removeprefix(_BASELINE)
        if other.startswith(_BASELINE) and baseline not in {*labelled, "baseline"}:
            axes.annotate(baseline[:40], (steps[0], mean[0]), (2, -11), textcoords="offset points", fontsize=9)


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
        if name.startswith(GAIN):
            axes.axhline(0, color="grey", linestyle="--", linewidth=1)
        for group, colour in zip(groups, COLOURS, strict=False):
            curves = group.curves(name)
            if curves:
                draw_curve(axes, *curves, colour)
                _draw_companions(axes, name, group, colour)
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
    """Returns a bar for each group, with the seconds that a run spent on collecting, updating and evaluating."""
    figure = Figure((_WIDTH, 1 + 0.35 * len(groups)), layout="constrained")
    axes = figure.add_subplot(xlabel="seconds for each run")
    left = np.zeros(len(groups))
    for name, label, colour in (
        ("collect_seconds", "collecting", "#5b7f95"),
        ("update_seconds", "updating", "#e0a458"),
        ("evaluate_seconds", "evaluating", "#8fb996"),
    ):
        seconds = np.array([np.mean(group.last(name) or [0]) for group in groups])
        axes.barh(range(len(groups)), seconds, 0.6, left, label=label, color=colour)
        left += seconds
    axes.set_yticks(range(len(groups)), [group.label[:70] for group in groups])
    axes.invert_yaxis()
    axes.grid(False, axis="y")
    figure.legend(loc="outside right upper", frameon=False)
    return figure
