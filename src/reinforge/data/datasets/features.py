"""Summarises each scalar of a dataset's observations, actions and rewards."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from gymnasium.spaces import Box

from reinforge.data.datasets.disk import Dataset, chunks, earned_rewards
from reinforge.data.table import Table
from reinforge.spaces.columns import Column
from reinforge.spaces.leaves import Array, Leaf, choices, leaves

_SAMPLE = 20_000
# A wider leaf, such as an image, is described as a whole.
_WIDEST = 512
_MOST_LISTED = 12


class Feature(NamedTuple):
    """One scalar of each step, such as an element of the observation, with its statistics."""

    name: str
    sample: Array
    low: float
    high: float
    counts: dict[str, int] | None = None
    """How often each choice occurs, if the feature is discrete."""
    bounds: tuple[float, float] = (-np.inf, np.inf)


def listed(names: Sequence[str]) -> str:
    """Joins the first few names with commas, and says how many more there are."""
    more = len(names) - _MOST_LISTED
    text = ", ".join(names[:_MOST_LISTED])
    if more > 0:
        text += f" and {more:,} more"
    return text


def _elements(parts: Sequence[Leaf], columns: Sequence[Column]) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Yields the name and the categories of each scalar in the leaves."""
    flat = columns or [Column(name=leaf.name, size=int(np.prod(leaf.shape))) for leaf in parts]
    for column in flat:
        if column.size == 1:
            yield column.name, column.words
        else:
            for at in range(column.size):
                yield f"{column.name}[{at}]", column.words


def _features(
    table: Table, parts: Sequence[Leaf], columns: Sequence[Column], rows: Array, sample: Array
) -> Iterator[Feature]:
    elements = _elements(parts, columns)
    for leaf in parts:
        values = table[leaf.name].reshape(len(table), -1)
        found = choices(leaf.space)
        named = [next(elements) for _ in range(values.shape[1])]
        ranges = np.array(
            [(values[part].min(0), values[part].max(0)) for part in chunks(rows, {"": values})], np.float64
        )
        low = ranges[:, 0].min(0)
        high = ranges[:, 1].max(0)
        if len(named) > _WIDEST:
            yield Feature(f"{leaf.name} {list(leaf.shape)}", np.zeros(0), low.min(), high.max())
            continue
        for at, (name, words) in enumerate(named):
            feature = Feature(name, values[sample, at].astype(np.float64), low[at], high[at])
            if found:
                start, count = (int(array.flat[at]) for array in found)
                counts = np.bincount(values[rows, at].astype(np.int64) - start, minlength=count).tolist()
                labels = words or map(str, range(start, start + count))
                feature = feature._replace(counts=dict(zip(labels, counts, strict=True)))
            elif isinstance(leaf.space, Box):
                feature = feature._replace(bounds=(leaf.space.low.flat[at], leaf.space.high.flat[at]))
            yield feature


class Summary(NamedTuple):
    """The steps of a dataset, and the statistics of each scalar in them."""

    rows: Array
    """The rows of the steps, which are those with a known reward."""
    episode: Array
    """Each step's episode, counted from 0."""
    earned: Array
    observations: list[Feature]
    actions: list[Feature]
    rewards: list[Feature]
    """It is empty if the dataset has none."""


def summarise(dataset: Dataset, reward_name: str | None) -> Summary:
    """Returns the statistics of a dataset. `reward_name` is None if it has no rewards."""
    agent, table = dataset
    earned = earned_rewards(table)
    rows = np.flatnonzero(~np.isnan(earned))
    sample = np.sort(np.random.default_rng(0).permutation(rows)[:_SAMPLE])
    columns = agent.columns
    parts = [leaf for leaf in agent.observation_leaves if not leaf.whole]
    if columns and any(column.words for column in columns.observation):
        parts = leaves(agent.observation_space, "observation")
    observation_columns = columns.observation if columns else ()
    action_columns = columns.action if columns else ()
    rewards = []
    if reward_name:
        rewards.append(Feature(reward_name, earned[sample], earned[rows].min(), earned[rows].max()))
    return Summary(
        rows=rows,
        episode=np.unique(table["stream"][rows], return_inverse=True)[1],
        earned=earned[rows],
        observations=list(_features(table, parts, observation_columns, rows, sample)),
        actions=list(_features(table, agent.action_leaves, action_columns, rows, sample)),
        rewards=rewards,
    )
