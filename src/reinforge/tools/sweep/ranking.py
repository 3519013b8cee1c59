"""The result of a sweep: its trials, best first, and how sure their order is."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

import numpy as np

from reinforge.core import markup
from reinforge.tools.report.groups import half_interval, read_groups
from reinforge.tools.report.notebook import learning_curves
from reinforge.tools.sweep.definitions import described
from reinforge.tools.sweep.search import Choices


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

    @property
    def outcome(self) -> str:
        """The mean score, with its 95% interval over the seeds."""
        if self.failures:
            return "failed"
        if len(self.scores) == 1:
            return f"{self.scores[0]:.4g}"
        return f"{fmean(self.scores):.4g} ± {float(half_interval(np.array(self.scores))):.4g}"

    def __str__(self) -> str:
        return f"{self.outcome:>20}  {self.folder.name}  {in_words(self.choices)}".rstrip()


def _reach_of_difference(first: Sequence[float], second: Sequence[float]) -> float:
    """Returns half the width of Welch's 95% interval. Equal seeds hardly pair runs whose settings differ."""
    from scipy import stats

    sizes = np.array([len(first), len(second)])
    variances = np.array([np.var(first, ddof=1), np.var(second, ddof=1)]) / sizes
    if not variances.any():
        return 0.0
    freedom = variances.sum() ** 2 / (variances**2 / (sizes - 1)).sum()
    return float(stats.t.ppf(0.975, freedom) * np.sqrt(variances.sum()))


def remarks_on(trials: Sequence[Trial]) -> list[str]:
    """Says what the intervals are, and if the best trial is not clearly ahead of the next."""
    finished = [trial for trial in trials if not trial.failures]
    if not finished:
        return []
    if len(finished[0].scores) == 1:
        return ["With one seed each, the order may be luck. More seeds give intervals."] if finished[1:] else []
    remarks = [f"± is the 95% interval over {len(finished[0].scores)} seeds."]
    if finished[1:]:
        best, second = finished[:2]
        lead = fmean(best.scores) - fmean(second.scores)
        reach = _reach_of_difference(best.scores, second.scores)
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
