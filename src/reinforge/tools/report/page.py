"""Builds the report's HTML page, which has no scripts and loads nothing."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jinja2
import matplotlib
import numpy as np
from matplotlib.figure import Figure

from reinforge.core import markup
from reinforge.tools.report.charts import (
    BESIDE_ESTIMATE,
    COLOURS,
    COMPANIONS,
    COST_OF,
    ESTIMATE,
    GAIN,
    STYLE,
    panels,
    time_bars,
)
from reinforge.tools.report.groups import ABSENT, SCORES, Group, differing
from reinforge.tools.report.imagination import figures_of, previews_of
from reinforge.training.differences import reach_of

_CHARTS_IN_NOTEBOOK = 6
_OUTCOMES = (
    GAIN,
    COST_OF,
    "episode_return",
    "episode_length",
    "evaluation_score",
    "evaluation_return",
    "evaluation_vs_",
    "evaluation_estimate",
    "evaluation_disagreement",
    "self_play/score",
    "self_play/return",
    "self_play/rating",
    "info/",
    "info_total/",
    "kl_from_start",
)
_BOOKKEEPING = {
    "steps",
    "episodes",
    "collect_seconds",
    "update_seconds",
    "evaluate_seconds",
    "evaluation_steps",
    "evaluation_length",
    "updates",
}
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("reinforge.tools.report", "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)


def _rendered(figure: Figure, file_format: str) -> bytes:
    content = io.BytesIO()
    metadata = {"Creator": None} if file_format == "svg" else None
    # The warning about a missing glyph is ignored, since the browser shows the text in its own fonts.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        figure.savefig(content, format=file_format, dpi=110, metadata=metadata)
    return content.getvalue()


def _inline(figure: Figure) -> str:
    return "<svg" + _rendered(figure, "svg").decode().partition("<svg")[2]


def _mean(values: Sequence[float]) -> str:
    """Returns the mean as text, with its 95% interval if there are several values."""
    if not values:
        return ABSENT
    mean = np.mean(values)
    digits = ",.0f" if abs(mean) >= 100 else ".3g"
    if len(values) == 1:
        return f"{mean:{digits}}"
    reach = reach_of([np.array(values)])
    return f"{mean:{digits}} ± {reach:{digits}}"


def _metric_names(groups: Sequence[Group]) -> tuple[list[str], list[str]]:
    """Returns the names of the outcome metrics, and those of the other metrics that ever change."""
    names = dict.fromkeys(name for group in groups for name in group.names if not name.startswith(COMPANIONS))
    values = {
        name: {value for group in groups for series in group.series(name) for value in series[1]} for name in names
    }
    # A sum is not drawn beside a final value that it always equals.
    twins = {name: name.replace("info_total/", "info/", 1) for name in names if "info_total/" in name}
    # Nor is it drawn a second time where a constraint limits it.
    twins |= {name.replace(COST_OF, "evaluation_info_total/", 1): name for name in names if name.startswith(COST_OF)}
    names = {name: None for name in names if name not in twins or values[name] != values.get(twins[name])}
    outcomes = [name for name in names if values[name] and any(part in name for part in _OUTCOMES)]
    others = [name for name in names if len(values[name]) > 1 and name not in {*outcomes, *_BOOKKEEPING}]
    against = [name for name in outcomes if "_vs_" in name or name.startswith("self_play/")]
    # A zero-sum game's return is always 0 but for rounding, so it is left out if there is anything else to show.
    kept = [name for name in outcomes if max(map(abs, values[name])) > 1e-6 or not (against or len(outcomes) > 2)]
    # A gain or a cost of 0 is a result.
    compared = [name for prefix in (GAIN, COST_OF) for name in outcomes if name.startswith(prefix)]
    kept = [name for name in kept if name not in compared]
    kept.sort(
        key=lambda name: (name not in against, "_vs_" not in name, "return" not in name and "estimate" not in name)
    )
    return compared + kept, others


def _summary(group: Group, score: str) -> list[str]:
    """Returns a group's seeds, steps, last score and speed."""
    return [
        ", ".join(map(str, group.seeds)),
        f"{min(group.last('steps') or [0]):,.0f}",
        _mean(group.last(score)),
        _mean(group.last("steps_per_second")).partition(" ")[0],
    ]


def _estimates(groups: Sequence[Group]) -> Iterator[tuple[Group, list[Any]]]:
    """Yields the cells for each run's last estimate, with the reasons to doubt it."""
    for group in groups:
        for seed, rows in zip(group.seeds, group.metrics, strict=True):
            estimated = [row for row in rows if ESTIMATE in row]
            if not estimated:
                continue
            row = estimated[-1]
            value, low, high, logged = (_mean([row.get(name) or 0]) for name in (ESTIMATE, *BESIDE_ESTIMATE))
            doubts = " ".join(row.get("evaluation_warnings", ()))
            yield group, [seed, f"{value} ({low} to {high})", logged, row.get("evaluation_method"), doubts]


def _conversations(groups: Sequence[Group]) -> Iterator[tuple[Group, str, str, list[str]]]:
    """Yields the steps, return and turns of samples from the start, middle and end of each group's first run."""
    for group in groups:
        rows = [row for row in group.metrics[0] if row.get("conversations")]
        if not rows:
            continue
        for at in sorted({0, len(rows) // 2, len(rows) - 1}):
            for sample in rows[at]["conversations"]:
                yield group, f"{rows[at]['steps']:,}", _mean([sample["return"]]), sample["texts"]


def _imagined(groups: Sequence[Group]) -> Iterator[tuple[Group, str, list[str]]]:
    """Yields the figures of each policy with a world model, in each group's first run."""
    for group in groups:
        if any(name.endswith("dynamics_loss") for name in group.names):
            previews = previews_of(group.paths[0])
            for name, preview in previews.items():
                yield group, name if len(previews) > 1 else "", list(map(_inline, figures_of(preview)))


def _remarks(groups: Sequence[Group], kind: str) -> Iterator[tuple[Group, int, list[str]]]:
    """Yields the seed and the sentences of each run that has `verdicts`, or `findings`."""
    for group in groups:
        for seed, sentences in zip(group.seeds, getattr(group, kind), strict=True):
            if sentences:
                yield group, seed, sentences


def _ranked(groups: Sequence[Group]) -> tuple[list[Group], list[Group], str]:
    """Returns the groups, best first, those of them that are drawn, and the metric that ranks them."""
    score = next((name for name in SCORES if all(group.series(name) for group in groups)), SCORES[-1])
    ranked = sorted(groups, key=lambda group: (not group.within_limits, -np.mean(group.last(score) or [-np.inf])))
    for group, colour in zip(ranked, COLOURS, strict=False):
        group.colour = colour
    return ranked, ranked[: len(COLOURS)], score


def _styled() -> AbstractContextManager[None]:
    return matplotlib.rc_context(STYLE)  # type: ignore[arg-type]


def page_of(groups: Sequence[Group]) -> str:
    """Returns the page that compares the groups."""
    groups, drawn, score = _ranked(groups)
    outcomes, others = _metric_names(drawn)
    charts = {}
    with _styled():
        if outcomes:
            charts["Learning"] = _inline(panels(drawn, outcomes, columns=2, height=3.3))
        if others:
            charts["Losses and other metrics"] = _inline(panels(drawn, others, columns=4, height=2.2))
        time_chart = _inline(time_bars(drawn))
        imagined = list(_imagined(drawn))
    return _TEMPLATES.get_template("page.html.jinja").render(
        groups=groups,
        drawn=len(drawn),
        score=score,
        verdicts=list(_remarks(groups, "verdicts")),
        findings=list(_remarks(groups, "findings")),
        summary=[(group, _summary(group, score)) for group in groups],
        estimates=list(_estimates(groups)),
        charts=charts,
        imagined=imagined,
        conversations=list(_conversations(drawn)),
        time_chart=time_chart,
        differing=differing(groups),
        absent=ABSENT,
    )


def _curves(groups: Sequence[Group], most: int | None = None) -> Figure:
    """Returns a figure of the outcomes, or else of the losses, or else of the score."""
    _, drawn, score = _ranked(groups)
    outcomes, others = _metric_names(drawn)
    outcomes = [name for name in outcomes if name != "episode_length"]
    losses = [name for name in others if "loss" in name]
    return panels(drawn, (outcomes or losses or [score])[:most], columns=2, height=3.6, legend=True)


def picture_of(groups: Sequence[Group]) -> bytes:
    """Returns the learning curves as a PNG file."""
    with _styled():
        return _rendered(_curves(groups), "png")


def curves_image(groups: Sequence[Group]) -> markup.Html:
    """Returns the first few learning curves, for a notebook."""
    with _styled():
        return markup.image(_curves(groups, _CHARTS_IN_NOTEBOOK), "learning curves")
