"""Builds the report's HTML page, which has no scripts and loads nothing."""

import io
import warnings
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from reinforge.storage.files import replace_bytes, replace_text
from reinforge.tools.report.charts import BESIDE_ESTIMATE, COLOURS, ESTIMATE, STYLE, half_interval, panels, time_bars
from reinforge.tools.report.groups import ABSENT, Group, differing, read_groups

_SCORES = (
    "evaluation_return_vs_random",
    "evaluation_vs_random",
    "evaluation_return",
    "evaluation_estimate",
    "self_play/rating",
    "episode_return",
)
_OUTCOMES = (
    "episode_return",
    "episode_length",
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
    "evaluation_steps",
    "evaluation_length",
    "updates",
}
_PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Reinforge report</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #222; max-width: 1100px; margin: 2em auto; padding: 0 1em }
h2 { margin: 1.6em 0 .4em } p { color: #555 } svg { width: 100%%; height: auto } .table { overflow-x: auto }
table { border-collapse: collapse } th, td { padding: .3em 1.4em .3em 0; border-bottom: 1px solid #ddd }
th, td { text-align: left; vertical-align: top; overflow-wrap: anywhere; min-width: 4em }
i { display: inline-block; width: .8em; height: .8em; margin-right: .4em; border-radius: 2px }
.talk { white-space: pre-wrap } .talk b { background: #eef3fb; font-weight: normal; outline: 1px solid #c9d7ee }
</style>
<h1>Reinforge report</h1>
%s
</html>
"""


def _rendered(figure: Figure, file_format: str) -> bytes:
    content = io.BytesIO()
    # The warning about a missing glyph is ignored, since the browser shows the text in its own fonts.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        figure.savefig(
            content, format=file_format, dpi=110, metadata={"Creator": None} if file_format == "svg" else None
        )
    return content.getvalue()


def _inline(figure: Figure) -> str:
    return "<svg" + _rendered(figure, "svg").decode().partition("<svg")[2]


def _table(head: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    """Returns an HTML table. The cells must already be escaped."""
    lines = [
        "".join(f"<th>{cell}</th>" for cell in head),
        *("".join(f"<td>{cell}</td>" for cell in row) for row in rows),
    ]
    return f'<div class="table"><table>{"".join(f"<tr>{line}</tr>" for line in lines)}</table></div>'


def _mean(values: Sequence[float]) -> str:
    if not values:
        return ABSENT
    mean = np.mean(values)
    reach = float(half_interval(np.array(values)))
    digits = ",.0f" if abs(mean) >= 100 else ".3g"
    return f"{mean:{digits}}" + (f" ± {reach:{digits}}" if len(values) > 1 else "")


def _metric_names(groups: Sequence[Group]) -> tuple[list[str], list[str]]:
    """Returns the names of the outcome metrics, and those of the other metrics that ever change."""
    names = dict.fromkeys(name for group in groups for rows in group.metrics for row in rows for name in row)
    names = {name: None for name in names if name not in BESIDE_ESTIMATE}
    values = {
        name: {value for group in groups for series in group.series(name) for value in series[1]} for name in names
    }
    # A sum is not drawn beside a final value that it always equals.
    twins = {name: name.replace("info_total/", "info/", 1) for name in names if "info_total/" in name}
    names = {name: None for name in names if name not in twins or values[name] != values.get(twins[name])}
    outcomes = [name for name in names if values[name] and any(part in name for part in _OUTCOMES)]
    others = [name for name in names if len(values[name]) > 1 and name not in {*outcomes, *_BOOKKEEPING}]
    against = [name for name in outcomes if "_vs_" in name or name.startswith("self_play/")]
    # A zero-sum game's return is always 0 but for rounding, so it is left out if there is anything else to show.
    kept = [name for name in outcomes if max(map(abs, values[name])) > 1e-6 or not (against or len(outcomes) > 2)]
    return sorted(
        kept,
        key=lambda name: (name not in against, "_vs_" not in name, "return" not in name and "estimate" not in name),
    ), others


def _estimates(groups: Sequence[Group], titles: Sequence[str]) -> list[str]:
    """Returns the section with each run's last estimate, and the reasons to doubt it."""
    cells = []
    for title, group in zip(titles, groups, strict=True):
        for seed, rows in zip(group.seeds, group.metrics, strict=True):
            for row in [own for own in rows if ESTIMATE in own][-1:]:
                value, low, high, logged = (_mean([row.get(name) or 0]) for name in (ESTIMATE, *BESIDE_ESTIMATE))
                texts = seed, row.get("evaluation_method"), " ".join(row.get("evaluation_warnings", ()))
                seed_text, method, doubts = (escape(str(text)) for text in texts)
                cells.append([title, seed_text, f"{value} ({low} to {high})", logged, method, doubts])
    head = ["Runs", "Seed", "Return (95% interval)", "Logged return", "Method", "Warnings"]
    if cells:
        return ["<h2>Last estimates</h2>", _table(head, cells)]
    return []


def _conversation(texts: Sequence[Any]) -> str:
    turns = (f"<b>{escape(str(text))}</b>" if at % 2 else escape(str(text)) for at, text in enumerate(texts))
    return f'<div class="talk">{"".join(turns)}</div>'


def _conversations(groups: Sequence[Group], titles: Sequence[str]) -> list[str]:
    """Returns the section with samples from the start, the middle and the end of each group's first run."""
    cells = []
    for title, group in zip(titles, groups, strict=False):
        rows = [row for row in group.metrics[0] if row.get("conversations")]
        for row in (rows[at] for at in sorted({0, len(rows) // 2, len(rows) - 1}) if rows):
            samples = ((_mean([sample["return"]]), _conversation(sample["texts"])) for sample in row["conversations"])
            cells += [[title, f"{row['steps']:,}", *sample] for sample in samples]
    head = ["<h2>Sample conversations</h2>", "<p>These are training episodes. What the model wrote is shaded.</p>"]
    if cells:
        return [*head, _table(["Runs", "Steps", "Return", "Conversation"], cells)]
    return []


def _sections(groups: list[Group], score: str) -> list[str]:
    drawn = groups[: len(COLOURS)]
    marks = [f'<i style="background:{colour}"></i>' for colour in COLOURS]
    titles = [(marks[index] if index < len(marks) else "") + escape(group.label) for index, group in enumerate(groups)]
    summary = [
        [
            title,
            escape(", ".join(map(str, group.seeds))),
            f"{min(group.last('steps') or [0]):,.0f}",
            _mean(group.last(score)),
            _mean(group.last("steps_per_second")).partition(" ")[0],
        ]
        for title, group in zip(titles, groups, strict=True)
    ]
    parts = [_table(["Runs", "Seeds", "Steps", f"Last {escape(score)}", "Steps a second"], summary)]
    note = "Runs that differ only in their seeds are grouped: lines are their means, and bands and ± are 95% intervals."
    parts.append(f"<p>{note}{f' The best {len(drawn)} groups are drawn.' if len(groups) > len(drawn) else ''}</p>")
    parts += _estimates(groups, titles)
    outcomes, others = _metric_names(drawn)
    for title, names, columns, height in (
        ("Learning", outcomes, 2, 3.3),
        ("Losses and other metrics", others, 4, 2.2),
    ):
        parts += [f"<h2>{title}</h2>", _inline(panels(drawn, names, columns, height))] if names else []
    parts += _conversations(drawn, titles)
    parts += ["<h2>Where the time went</h2>", _inline(time_bars(drawn))]
    names = differing(groups)
    if names:
        cells = [[escape(name), *(escape(group.settings.get(name, ABSENT)) for group in groups)] for name in names]
        grid = [["", *titles], *cells]
        # The longer side runs down the page.
        if len(names) > len(groups):
            head, *rows = grid
        else:
            head, *rows = zip(*grid, strict=True)
        parts += ["<h2>Settings that differ</h2>", _table(head, rows)]
    shared = [[escape(name), escape(value)] for name, value in groups[0].settings.items() if name not in names]
    folders = [
        [title, "<br>".join(escape(str(path)) for path in group.paths)]
        for title, group in zip(titles, groups, strict=True)
    ]
    for title, table in (
        ("Settings in common", _table(["Setting", "Value"], shared)),
        ("Folders", _table(["Runs", "Paths"], folders)),
    ):
        parts.append(f"<h2>{title}</h2><details><summary>Show</summary>{table}</details>")
    return parts


def write_report(paths: Iterable[str | Path], out: Path, png: Path | None = None) -> None:
    groups = read_groups(paths)
    score = next((name for name in _SCORES if all(group.series(name) for group in groups)), _SCORES[-1])
    groups.sort(key=lambda group: -np.mean(group.last(score) or [-np.inf]))
    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        replace_text(out, _PAGE % "\n".join(_sections(groups, score)))
        if png is not None:
            drawn = groups[: len(COLOURS)]
            outcomes, others = _metric_names(drawn)
            names = (
                [name for name in outcomes if name != "episode_length"]
                or [name for name in others if "loss" in name]
                or [score]
            )
            replace_bytes(png, _rendered(panels(drawn, names, 2, 3.6, legend=True), "png"))
