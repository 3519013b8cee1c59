"""Finds what looks like a mistake in a dataset, but may also be right.

What would spoil a result is a warning, which training shows too. The rest is shown only by `reinforge check`.
"""

from collections.abc import Iterator
from logging import DEBUG, WARNING

import numpy as np

from reinforge.data.datasets.copies import has_copies, has_fractions
from reinforge.data.datasets.disk import Dataset, chunks
from reinforge.data.datasets.features import Feature, Summary, listed
from reinforge.data.datasets.recognising import Episodes
from reinforge.data.datasets.settings import DatasetSettings
from reinforge.spaces.leaves import Array

# With fewer steps than this, two columns may agree by chance.
_FEWEST_FOR_LEAKS = 20
_OUTLYING_SPREADS = 30

Doubts = Iterator[tuple[int, str]]
"""Logging levels and remarks."""


def _labels(sample: Array) -> Array | None:
    """Returns each value's index among the distinct ones, or None unless those are few."""
    distinct, labels = np.unique(sample, return_inverse=True)
    if len(distinct) * 10 <= len(sample):
        return labels
    return None


def _leaks(summary: Summary) -> Doubts:
    """Finds observations that are a linear function of their step's action or reward, or a relabelling of it."""

    def varies(feature: Feature) -> bool:
        return len(feature.sample) >= _FEWEST_FOR_LEAKS and bool(feature.sample.std())

    kinds = {"action": summary.actions, "reward": summary.rewards}
    outcomes = [(kind, own, _labels(own.sample)) for kind in kinds for own in filter(varies, kinds[kind])]
    for feature in filter(varies, summary.observations):
        labels = _labels(feature.sample)
        for kind, outcome, others in outcomes:
            is_same = abs(np.corrcoef(feature.sample, outcome.sample)[0, 1]) > 0.9999
            if labels is not None and others is not None and labels.max() == others.max():
                is_same |= len(np.unique(labels * len(labels) + others)) == labels.max() + 1
            if is_same:
                problem = f"The observation '{feature.name}' gives away the {kind} of its own step ('{outcome.name}')."
                yield WARNING, f"{problem} If it is known only after acting, leave it out."


def _of_values(summary: Summary) -> Doubts:
    seen = summary.observations
    constant = [feature.name for feature in seen if feature.low == feature.high]
    if constant:
        yield DEBUG, f"These observations never change, so nothing can be learned from them: {listed(constant)}."
    beyond = [feature.name for feature in seen if feature.low < feature.bounds[0] or feature.high > feature.bounds[1]]
    if beyond:
        problem = f"These observations leave the bounds of their space: {listed(beyond)}."
        yield WARNING, f"{problem} Check their order and units."
    for feature in seen:
        rare = [word for word, count in (feature.counts or {}).items() if count == 1 and not word.isdigit()]
        if rare:
            yield DEBUG, f"'{feature.name}' has words that occur only once, which may be typos: {listed(rare)}."
    for feature in summary.actions:
        never = [name for name, count in (feature.counts or {}).items() if not count]
        if feature.low == feature.high:
            if feature.counts:
                only = max(feature.counts, key=feature.counts.__getitem__)
            else:
                only = f"{feature.low:g}"
            yield DEBUG, f"'{feature.name}' is always {only}, so the data shows no alternative to it."
        elif never:
            yield DEBUG, f"'{feature.name}' is never {listed(never)}, so the data says nothing about that."


def _outliers(summary: Summary) -> Doubts:
    for feature in (*summary.observations, *summary.actions, *summary.rewards):
        if feature.counts is not None or not len(feature.sample):
            continue
        low, high = np.quantile(feature.sample, [0.05, 0.95], method="nearest")
        if low - feature.low > feature.high - high:
            worst = feature.low
        else:
            worst = feature.high
        if low < high and max(low - worst, worst - high) > _OUTLYING_SPREADS * (high - low):
            problem = (
                f"'{feature.name}' reaches {worst:.6g}, while nine in ten values lie from {low:.4g} to {high:.4g}."
            )
            yield WARNING, f"{problem} It may be a typo, or a code for a missing value."


def _repeats(settings: DatasetSettings, dataset: Dataset, summary: Summary) -> Doubts:
    """Finds repeated steps and episodes. It skips discrete observations, which repeat by nature, and collections."""
    agent, table = dataset
    seen = agent.observation_leaves
    if any(leaf.whole for leaf in seen) or not any(leaf.dtype.kind == "f" for leaf in seen):
        return
    # Steps are compared by a random weighted sum of their numbers, which needs no copy of the dataset.
    random = np.random.default_rng(0)
    rows = summary.rows
    digest = np.full(len(table), np.nan)
    digest[rows] = summary.earned
    for leaf in (*seen, *agent.action_leaves):
        values = table[leaf.name].reshape(len(table), -1)
        weights = random.random(values.shape[1])
        for part in chunks(rows, {"": values}):
            digest[part] += (values[part] * weights).sum(1)
    repeats = int(((digest == digest[table["next"]]) & table.trainable).sum())
    # A table's whole numbers are read as floats, but may number a few states.
    is_measured = has_fractions(dataset)
    if repeats and is_measured:
        problem = f"{repeats:,} step(s) repeat the one before in observation, action and reward."
        yield WARNING, f"{problem} Were rows logged twice?"
    episodes = Episodes(dataset)
    whole = episodes.whole[episodes.lengths > 1]
    copies = len(whole) - len(np.unique(whole))
    # A server's log names its decisions, and copies of those are refused when it is read.
    if copies and not settings.is_log and (is_measured or has_copies(dataset)):
        yield WARNING, f"{copies:,} episode(s) are copies of others, so they weigh more. Was a file added twice?"


def doubts(settings: DatasetSettings, dataset: Dataset, summary: Summary) -> Doubts:
    """Yields a logging level and a remark for each thing in the dataset that looks like a mistake."""
    lengths = np.bincount(summary.episode)
    if summary.rewards and not summary.earned.any():
        yield WARNING, "Every reward is 0, so only BC and GAIL can learn from this data."
    if lengths.max() == 1 and not settings.one_step:
        remark = "Every episode has one step."
        if settings.is_table:
            remark += " Unless each decision stands alone, check dataset.episode and dataset.end."
        yield DEBUG, remark
    if len(lengths) == 1 and settings.validation:
        remark = "There is only one episode, so none can be held out for the validation loss."
        if settings.is_table:
            remark += " If each row is a decision of its own, set dataset.one_step=true."
        yield WARNING, remark
    yield from _of_values(summary)
    yield from _leaks(summary)
    yield from _outliers(summary)
    yield from _repeats(settings, dataset, summary)
