"""Shows runs in a notebook."""

from collections.abc import Sequence
from pathlib import Path

from reinforge.core import markup
from reinforge.core.errors import SettingsError
from reinforge.tools.report.extra import need_report_extra
from reinforge.tools.report.groups import SCORES, Group, read_groups
from reinforge.training.display import comparisons, rounded


def learning_curves(groups: Sequence[Group]) -> markup.Html:
    """Returns a picture of how the best groups learned, or says which extra that needs."""
    try:
        need_report_extra()
    except SettingsError:
        return markup.tag("p", "Install Reinforge's `report` extra to see the learning curves.")
    from reinforge.tools.report.page import curves_image

    return curves_image(groups)


def run_html(path: str | Path) -> str:
    """Returns a run's summary, its verdict, what looks wrong in its metrics, and its learning curves."""
    groups = read_groups([path], nested=False)
    (group,) = groups
    cells = [("run", str(path))]
    cells += [(name, group.settings.get(name, "null")) for name in ("env", "algorithm.name")]
    cells += [(name, f"{value:,.0f}") for name in ("steps", "steps_per_second") for value in group.last(name)]
    cells += [(name, rounded(value)) for name in (*SCORES, "validation_loss") for value in group.last(name)]
    evaluations = [row for row in group.metrics[0] if "evaluation_steps" in row]
    if evaluations and (said := comparisons(evaluations[-1])):
        cells.append(("last evaluation", "; ".join(said)))
    summary = markup.table([], [(name, value) for name, value in cells if value != "null"])
    curves = [learning_curves(groups)] if group.metrics[0] else []
    return markup.block(summary, *group.verdicts[0], *group.findings[0], *curves)
