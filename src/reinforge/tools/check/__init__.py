"""`reinforge check`: looks at an env or a dataset before training, and reports in plain words."""

from reinforge.tools.check.command import check

__all__ = ["check"]
