"""The `reinforge check` command, which examines an env or a dataset before training and reports what it finds."""

from reinforge.tools.check.command import check

__all__ = ["check"]
