"""The libraries that reports need."""

from reinforge.core.extras import need


def need_report_extra() -> None:
    """Raises if the extra `report` is not installed."""
    for module in ("jinja2", "matplotlib"):
        need(module, "report", "a report")
