"""`reinforge check`: looks at an env or a dataset before training, and reports in plain words."""

from reinforge.checking.env import check

__all__ = ["check"]
