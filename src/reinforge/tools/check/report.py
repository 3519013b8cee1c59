"""What `reinforge check` found."""

from dataclasses import dataclass, field


@dataclass
class Report:
    """The findings of `reinforge check`."""

    description: list[str] = field(default_factory=list)
    """Lines that describe what training would read and build."""
    problems: list[str] = field(default_factory=list)
    """Faults that would stop training, or make its result wrong."""
    notes: list[str] = field(default_factory=list)
    """Findings that are allowed, but worth knowing."""
    cause: BaseException | None = None
    """The exception that the env raised, if that ended the check."""
