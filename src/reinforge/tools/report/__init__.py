"""Writes an HTML page that compares runs."""

from collections.abc import Callable

from reinforge.core.extras import need


def writer() -> Callable[..., None]:
    """Returns the function that writes a report. It raises if the extra `report` is not installed."""
    for module in ("jinja2", "matplotlib", "scipy"):
        need(module, "report", "a report")
    from reinforge.tools.report.page import write_report

    return write_report
