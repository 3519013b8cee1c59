"""Reads runs for the report and groups them by their settings, without importing any code that they name."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from reinforge.core.errors import SettingsError
from reinforge.core.settings import dotted
from reinforge.spaces.leaves import Array
from reinforge.storage.folder import RunFolder
from reinforge.storage.metrics import METRICS, read_metrics

_SAME_EXPERIMENT = {"seed", "run_dir", "log_level"}
_POINTS = 150
_LONGEST_LABEL = 70
ABSENT = "-"


@dataclass
class Group:
    """Runs that differ only in their seeds."""

    settings: dict[str, str]
    paths: list[Path] = field(default_factory=list)
    seeds: list[int] = field(default_factory=list)
    metrics: list[list[dict[str, Any]]] = field(default_factory=list)
    label: str = ""
    colour: str | None = None
    """The colour of its curves, if it is among those that are drawn."""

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


def read_groups(paths: Iterable[str | Path]) -> list[Group]:
    """Reads and groups the runs. Each path is a run, or a folder with runs in it."""
    folders = []
    for path in map(Path, paths):
        found = sorted(file.parent.resolve() for file in path.rglob("config.yaml") if (file.parent / METRICS).exists())
        if not found:
            raise SettingsError(f"{path} holds no run")
        folders += found
    groups: dict[str, Group] = {}
    for folder in dict.fromkeys(folders):
        config = RunFolder.open(folder).read_config()
        settings = _flat({key: value for key, value in config.items() if key not in _SAME_EXPERIMENT})
        group = groups.setdefault(json.dumps(settings, sort_keys=True), Group(settings))
        group.paths.append(folder)
        group.seeds.append(config["seed"])
        rows = []
        for row in read_metrics(folder):
            rows += [*row.get("earlier_evaluations", ()), row]
        group.metrics.append(rows)
    _name(list(groups.values()))
    return list(groups.values())
