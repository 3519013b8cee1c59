"""Writes an HTML page that compares runs."""

from collections.abc import Callable

from reinforge.core.extras import need


def writer() -> Callable[..., None]:
    for module in ("matplotlib", "scipy"):
        need(module, "report", "a report")
    from reinforge.tools.report.page import write_report

    return write_report
