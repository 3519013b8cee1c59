"""Reads runs for the report and groups them by their settings, without importing any code that they name."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from reinforge.core.errors import CheckpointError, SettingsError
from reinforge.core.settings import dotted
from reinforge.spaces.leaves import Array
from reinforge.storage.folder import VERDICT, RunFolder
from reinforge.storage.metrics import METRICS, read_metrics
from reinforge.training.diagnosis import diagnose

_SAME_EXPERIMENT = {"seed", "run_dir", "log_level"}
_POINTS = 150
_LONGEST_LABEL = 70
ABSENT = "-"
SCORES = (
    "evaluation_return_vs_baseline",
    "evaluation_vs_baseline",
    "evaluation_return_vs_random",
    "evaluation_vs_random",
    "evaluation_score",
    "evaluation_return",
    "evaluation_estimate",
    "self_play/rating",
    "episode_return",
)
"""The first of these that all runs have ranks them."""


def half_interval(values: Array) -> Array:
    """Returns half the width of the 95% Student's t interval for the mean over the first axis."""
    from scipy import stats

    if len(values) < 2:
        return np.zeros(values.shape[1:])
    return np.asarray(stats.t.ppf(0.975, len(values) - 1) * values.std(0, ddof=1) / math.sqrt(len(values)))


@dataclass
class Group:
    """Runs that differ only in their seeds."""

    settings: dict[str, str]
    paths: list[Path] = field(default_factory=list)
    seeds: list[int] = field(default_factory=list)
    metrics: list[list[dict[str, Any]]] = field(default_factory=list)
    verdicts: list[list[str]] = field(default_factory=list)
    """For each run, the sentences on how its final policy did against its baselines and limits."""
    findings: list[list[str]] = field(default_factory=list)
    """For each run, what looks wrong in its metrics."""
    within_limits: bool = True
    """Whether no run's verdict says that it misses a limit."""
    label: str = ""
    colour: str | None = None
    """The colour of its curves, if it is among those that are drawn."""

    @property
    def names(self) -> list[str]:
        """The names of the metrics that any of its runs has."""
        return list(dict.fromkeys(name for rows in self.metrics for row in rows for name in row))

    def series(self, name: str) -> list[Array]:
        """Returns the metric's steps and values, as a [2, points] array, for each run that has it."""
        if name.startswith("evaluation_"):
            at = "evaluation_steps"
        else:
            at = "steps"
        found = [
            [(row.get(at, row.get("steps")), row[name]) for row in rows if isinstance(row.get(name), int | float)]
            for rows in self.metrics
        ]
        return [np.array(points, float).T for points in found if points]

    def curves(self, name: str) -> tuple[Array, Array] | None:
        """Returns steps, and values of shape [runs, steps], as far as all runs have come. Long curves are binned."""
        series = [_binned(*points) for points in self.series(name)]
        if not series:
            return None
        start = max(points[0][0] for points in series)
        end = min(points[0][-1] for points in series)
        steps = np.unique(max(series, key=lambda points: len(points[0]))[0].clip(min(start, end), end))
        return steps, np.array([np.interp(steps, *points) for points in series])

    def last(self, name: str) -> list[float]:
        """Returns the metric's last value in each run that has it."""
        return [float(series[1, -1]) for series in self.series(name)]


def _binned(steps: Array, values: Array) -> tuple[Array, Array]:
    starts = np.unique(np.linspace(0, len(steps), _POINTS, endpoint=False).astype(int))
    sizes = np.diff(starts, append=len(steps))
    return np.add.reduceat(steps, starts) / sizes, np.add.reduceat(values, starts) / sizes


def _flat(settings: Mapping[str, Any]) -> dict[str, str]:
    """Returns each setting as text, under its dotted name."""
    flat = {}
    for name, value in dotted(settings).items():
        if not isinstance(value, str):
            value = json.dumps(value, default=str, skipkeys=True)
        flat[name] = value
    return flat


def differing(groups: list[Group]) -> list[str]:
    """Returns the names of the settings in which any two groups differ."""
    names = dict.fromkeys(name for group in groups for name in group.settings)
    return [name for name in names if len({group.settings.get(name, ABSENT) for group in groups}) > 1]


def _name(groups: list[Group]) -> None:
    """Labels each group by the settings that differ, or by its folder if that label would be too long."""
    names = differing(groups)
    labels = [
        ", ".join(f"{name.removeprefix('algorithm.')}={group.settings.get(name, ABSENT)}" for name in names)
        for group in groups
    ]
    if not names or max(map(len, labels)) > _LONGEST_LABEL:
        labels = [group.paths[0].name for group in groups]
    if len(set(labels)) < len(labels):
        labels = [f"{group.paths[0].parent.name}/{group.paths[0].name}" for group in groups]
    for group, label in zip(groups, labels, strict=True):
        group.label = label


def _verdict(folder: Path) -> tuple[list[str], bool]:
    """Returns the verdict's sentences, and whether the run keeps its limits."""
    file = folder / VERDICT
    if not file.exists():
        return [], True
    try:
        stored = json.loads(file.read_bytes())
        return list(map(str, stored["sentences"])), bool(stored.get("within_limits", True))
    except (ValueError, KeyError, TypeError):
        raise CheckpointError(f"{file} is damaged. Delete it to go on without the verdict.") from None


def read_groups(paths: Iterable[str | Path], nested: bool = True) -> list[Group]:
    """Reads and groups the runs. Each path is a run or, with `nested`, a folder with runs in it."""
    folders = []
    for path in map(Path, paths):
        configs = path.glob("**/config.yaml" if nested else "config.yaml")
        found = sorted(file.parent.resolve() for file in configs if (file.parent / METRICS).exists())
        if not found:
            raise SettingsError(f"{path} holds no run")
        folders += found
    groups: dict[tuple[str, int], Group] = {}
    repeats: Counter[tuple[str, int]] = Counter()
    for folder in dict.fromkeys(folders):
        config = RunFolder.open(folder).read_config()
        settings = _flat({key: value for key, value in config.items() if key not in _SAME_EXPERIMENT})
        experiment = json.dumps(settings, sort_keys=True)
        # A seed that comes again is a copy, which would narrow the interval, or else a run of other code.
        repeats[experiment, config["seed"]] += 1
        group = groups.setdefault((experiment, repeats[experiment, config["seed"]]), Group(settings))
        group.paths.append(folder)
        group.seeds.append(config["seed"])
        logged = read_metrics(folder)
        sentences, within_limits = _verdict(folder)
        group.verdicts.append(sentences)
        group.within_limits &= within_limits
        group.findings.append(diagnose(logged, config))
        rows = []
        for row in logged:
            rows += [*row.get("earlier_evaluations", ()), row]
        group.metrics.append(rows)
    _name(list(groups.values()))
    return list(groups.values())
