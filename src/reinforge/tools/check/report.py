"""What `reinforge check` found."""

from dataclasses import dataclass, field


@dataclass
class Report:
    description: list[str] = field(default_factory=list)
    """What training would read and build."""
    problems: list[str] = field(default_factory=list)
    """What would stop training, or make its result wrong."""
    notes: list[str] = field(default_factory=list)
    """What is allowed, but worth knowing."""
    cause: BaseException | None = None
    """What the env raised, if that ended the check."""
