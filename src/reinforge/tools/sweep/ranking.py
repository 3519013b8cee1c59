"""The result of a sweep: its trials, best first, and how sure their order is."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

import numpy as np

from reinforge.core import markup
from reinforge.tools.report.groups import read_groups
from reinforge.tools.report.notebook import learning_curves
from reinforge.tools.sweep.definitions import described
from reinforge.tools.sweep.search import Choices, Merit
from reinforge.training.differences import reach_of


def in_words(choices: Choices) -> str:
    """Returns the choices as `setting=value` words, with floats rounded."""
    words = []
    for name, value in described(choices).items():
        if isinstance(value, float):
            words.append(f"{name}={value:.3g}")
        else:
            words.append(f"{name}={json.dumps(value)}")
    return " ".join(words)


@dataclass
class Trial:
    """One choice of values, with the score of each seed that has finished."""

    folder: Path
    choices: Choices
    scores: list[float] = field(default_factory=list)
    failures: int = 0
    excesses: list[float] = field(default_factory=list)
    """How far each seed is from keeping its limits."""

    @property
    def within_limits(self) -> bool:
        """Whether the policies of all its seeds keep their `constraints`."""
        return not any(self.excesses)

    @property
    def merit(self) -> Merit:
        return -fmean(self.excesses or [0]), fmean(self.scores or [0])

    @property
    def outcome(self) -> str:
        """The mean score, with its 95% interval over the seeds."""
        if self.failures:
            return "failed"
        words = f"{fmean(self.scores):.4g}"
        if len(self.scores) > 1:
            words += f" ± {reach_of([np.array(self.scores)]):.4g}"
        return words if self.within_limits else f"{words} (not within limits)"

    def __str__(self) -> str:
        return f"{self.outcome:>20}  {self.folder.name}  {in_words(self.choices)}".rstrip()


def remarks_on(trials: Sequence[Trial]) -> list[str]:
    """Says what the intervals are, and if the best trial is not clearly ahead of the next."""
    finished = [trial for trial in trials if not trial.failures]
    if not finished:
        return []
    remarks = []
    if not finished[0].within_limits:
        remarks.append("No trial is within its limits in every seed, so those that come nearest rank first.")
    if len(finished[0].scores) == 1:
        return remarks + ["With one seed each, the order may be luck. More seeds give intervals."] * bool(finished[1:])
    remarks.append(f"± is the 95% interval over {len(finished[0].scores)} seeds.")
    if finished[1:] and finished[1].within_limits:
        best, second = finished[:2]
        lead = fmean(best.scores) - fmean(second.scores)
        # This is Welch's interval, since equal seeds hardly pair runs whose settings differ.
        reach = reach_of([np.array(best.scores), np.array(second.scores)])
        if lead <= reach:
            remarks.append(
                f"{best.folder.name} is not clearly ahead of {second.folder.name}: it leads by {lead:.4g} "
                f"({lead - reach:.4g} to {lead + reach:.4g}). More seeds narrow the interval."
            )
    return remarks


@dataclass(frozen=True, repr=False)
class Ranking:
    """What a sweep has found. It prints as text, and a notebook displays it with the learning curves."""

    trials: list[Trial]
    """The trials, best first. For a population, this is the winner alone."""
    remarks: list[str]
    runs: list[Path]
    """The folders of the runs that are worth a report."""
    report: Path | None

    @property
    def best(self) -> Trial:
        return self.trials[0]

    def __repr__(self) -> str:
        return "\n".join(map(str, filter(None, [*self.trials, *self.remarks, self.report])))

    def _repr_html_(self) -> str:
        rows = [(trial.outcome, trial.folder, in_words(trial.choices)) for trial in self.trials]
        curves = [learning_curves(read_groups(self.runs))] if self.runs else []
        return markup.block(markup.table(["Score", "Folder", "Settings"], rows), *self.remarks, *curves)
