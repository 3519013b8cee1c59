"""What `reinforge check` found."""

import traceback
from dataclasses import dataclass, field

from reinforge.core import markup


@dataclass(repr=False)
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
    steps: int | None = None
    """The env steps that were tried, if any."""

    @property
    def findings(self) -> list[str]:
        """A line for each note and problem, and one that says so if there is no problem."""
        lines = [*(f"note: {note}" for note in self.notes), *(f"problem: {problem}" for problem in self.problems)]
        if not self.problems:
            lines.append(f"No problem found in {self.steps:,} steps." if self.steps else "No problem found.")
        return lines

    def __repr__(self) -> str:
        return "\n".join([*self.description, *self.findings])

    def _repr_html_(self) -> str:
        parts: list[str] = [markup.tag("pre", "\n".join(self.description))]
        rows = [*(("problem", text) for text in self.problems), *(("note", text) for text in self.notes)]
        if rows:
            parts.append(markup.table(["Kind", "Finding"], rows))
        if self.cause:
            parts.append(markup.tag("pre", *traceback.format_exception(self.cause)))
        if not self.problems:
            parts.append(self.findings[-1])
        return markup.block(*parts)
