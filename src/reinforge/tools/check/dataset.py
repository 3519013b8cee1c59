"""Reads a dataset as training would, describes it, and notes what looks like a mistake in it."""

import logging

import numpy as np

from reinforge.core.errors import DatasetError
from reinforge.data.datasets.disk import Dataset
from reinforge.data.datasets.doubts import doubts
from reinforge.data.datasets.features import Feature, Summary, listed, summarise
from reinforge.data.datasets.settings import DatasetSettings
from reinforge.spaces import AgentSpec
from reinforge.tools.check.report import Report
from reinforge.training.dataset import read_dataset

_MOST_DESCRIBED = 40


def _describe(feature: Feature) -> str:
    if feature.counts is None:
        mean = ""
        if len(feature.sample):
            mean = f", mean {feature.sample.mean():.4g}"
        return f"{feature.name}: from {feature.low:.6g} to {feature.high:.6g}{mean}"
    total = sum(feature.counts.values())
    return f"{feature.name}: " + listed([f"{name} {count / total:.0%}" for name, count in feature.counts.items()])


def _description(dataset: Dataset, summary: Summary) -> list[str]:
    lengths = np.bincount(summary.episode)
    returns = np.bincount(summary.episode, summary.earned)
    terminated = int(dataset.table["terminated"].sum())
    lines = [
        f"{len(summary.rows):,} steps in {len(lengths):,} episodes, of which {terminated:,} terminated",
        f"episode length: from {lengths.min():,} to {lengths.max():,}, mean {lengths.mean():.4g}",
    ]
    if summary.rewards:
        lines.append(f"return: from {returns.min():.6g} to {returns.max():.6g}, mean {returns.mean():.4g}")
    for title in ("observations", "actions", "rewards"):
        features = getattr(summary, title)
        if features:
            lines += [f"{title}:", *(f"  {_describe(feature)}" for feature in features[:_MOST_DESCRIBED])]
        if len(features) > _MOST_DESCRIBED:
            lines.append(f"  and {len(features) - _MOST_DESCRIBED:,} more")
    return lines


def check_dataset(
    settings: DatasetSettings, env: AgentSpec | None, report: Report, earlier: AgentSpec | None = None
) -> Dataset | None:
    """Reports on the dataset, and returns it as training would read it, or None if it cannot be read."""
    lines: list[str] = []

    def tell(level: int, remark: str) -> None:
        if level == logging.INFO:
            lines.append(remark)
        else:
            report.notes.append(remark)

    try:
        dataset = read_dataset(settings, env, earlier, tell)
    except DatasetError as error:
        report.problems.append(str(error))
        return None
    summary = summarise(dataset, settings.reward)
    lines += _description(dataset, summary)
    report.notes += [remark for _, remark in doubts(settings, dataset, summary)]
    report.description += [f"Dataset {listed(settings.path)}", *(f"  {line}" for line in lines)]
    return dataset
