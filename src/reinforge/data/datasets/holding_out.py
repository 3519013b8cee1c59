"""Picks the episodes that are held out, and recognises a dataset that a policy has learned from."""

import hashlib
from collections.abc import Iterable

import numpy as np

from reinforge.core.seeding import derive_seed
from reinforge.data.datasets.copies import originals
from reinforge.data.datasets.decision_log import digest_of_episodes
from reinforge.data.datasets.disk import Dataset, chunks
from reinforge.data.datasets.recognising import not_learned
from reinforge.data.datasets.settings import DatasetSettings
from reinforge.data.table import Table
from reinforge.spaces.learned_from import LearnedFrom
from reinforge.spaces.leaves import Array
from reinforge.spaces.ragged import is_ragged

_BLOCK = 10


def _digest(columns: Iterable[Array], rows: Array) -> str:
    digest = hashlib.sha256()
    for column in columns:
        for part in chunks(rows, {"": column}):
            if is_ragged(column):
                for cell in column[part]:
                    digest.update(cell.tobytes())
            else:
                digest.update(column[part].tobytes())
    return digest.hexdigest()[:16]


def _digests(dataset: Dataset, episodes: int) -> tuple[str, str]:
    """Returns digests of the steps and of the rewards of the first episodes. Their spelling does not count."""
    agent, table = dataset
    rows = np.argsort(table["stream"], kind="stable")
    rows = rows[table["stream"][rows] < episodes]
    names = ["stream", "terminated", *(leaf.name for leaf in (*agent.observation_leaves, *agent.action_leaves))]
    return _digest((table[name] for name in names if name in table.columns), rows), _digest([table["reward"]], rows)


def settings_digest(settings: DatasetSettings) -> str:
    """Returns a digest of the settings that decide what is read."""
    text = settings.model_dump_json(exclude={"validation", "seed"}, exclude_defaults=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def identify(dataset: Dataset, settings: DatasetSettings, seed: int, can_grow: bool) -> LearnedFrom:
    """Returns what a policy keeps of its dataset: digests of its content, and how its episodes are split."""
    table = dataset.table
    if can_grow:
        numbers = (table["number_in_log"][table["log"] == log] for log in range(len(settings.path)))
        episodes = tuple(int(own.max(initial=-1)) + 1 for own in numbers)
        # A log's rewards arrive late, and may be replaced.
        digests = digest_of_episodes(settings.path, episodes), ""
    else:
        episodes = (int(table["stream"].max()) + 1,)
        digests = _digests(dataset, episodes[0])
    return LearnedFrom(
        seed=seed,
        validation=settings.validation,
        episodes=episodes,
        can_grow=can_grow,
        steps_digest=digests[0],
        rewards_digest=digests[1],
        settings_digest=settings_digest(settings),
    )


def starts_with(dataset: Dataset, settings: DatasetSettings, earlier: LearnedFrom) -> bool:
    """Returns whether the dataset's first episodes are those of the earlier one."""
    if earlier.can_grow:
        return settings.is_log and digest_of_episodes(settings.path, earlier.episodes) == earlier.steps_digest
    return bool(earlier.episodes) and _digests(dataset, earlier.episodes[0])[0] == earlier.steps_digest


def _held_out_of_log(numbers: Array, validation: float, seed: int) -> Array:
    """Returns which episodes of a log are held out, given their numbers."""
    # Each episode's lot depends only on its number. The lots of a block are spread evenly, to keep the fraction.
    blocks = numbers.max(initial=0) // _BLOCK + 1
    draws = np.random.default_rng(seed).random((blocks, 2, _BLOCK))
    lots = (draws[:, 0].argsort(1) + draws[:, 1]) / _BLOCK
    return np.asarray(lots.ravel()[numbers] < validation)


def held_out(dataset: Dataset, split: LearnedFrom) -> Array:
    """Returns for each row whether its episode is held out. At least one episode is not."""
    table = dataset.table
    if split.can_grow:
        is_held = np.zeros(len(table), np.bool_)
        for log in np.unique(table["log"]).tolist():
            own = table["log"] == log
            seed = derive_seed(split.seed, "validation", log)
            is_held[own] = _held_out_of_log(table["number_in_log"][own], split.validation, seed)
        return np.asarray(is_held & ~is_held[table.trainable].all())
    episode = originals(dataset) if split.copies_together else table["stream"]
    episodes = np.unique(episode[table.trainable & ~added_since(table, split)])
    random = np.random.default_rng(derive_seed(split.seed, "validation"))
    chosen = []
    for stretch in np.split(episodes, np.searchsorted(episodes, split.grown_from)):
        count = min(int(np.ceil(split.validation * len(stretch))), len(stretch) - 1)
        chosen.append(random.permutation(stretch)[:count])
    return np.isin(episode, np.concatenate(chosen))


def unseen_in(dataset: Dataset, settings: DatasetSettings, learned_from: LearnedFrom) -> Array | None:
    """Returns for each row whether one run has not learned from it, or None if its episodes are not found here."""
    if starts_with(dataset, settings, learned_from):
        return np.asarray(held_out(dataset, learned_from) | added_since(dataset.table, learned_from))
    if learned_from.fingerprints:
        return not_learned(dataset, learned_from.fingerprints)
    return None


def seen_earlier(dataset: Dataset, settings: DatasetSettings, learned_from: LearnedFrom) -> Array:
    """Returns for each row whether one of the `earlier` runs has learned from it."""
    is_seen = np.zeros(len(dataset.table), np.bool_)
    for earlier in learned_from.earlier:
        is_unseen = unseen_in(dataset, settings, earlier)
        if is_unseen is not None:
            is_seen |= ~is_unseen
    return is_seen


def added_since(table: Table, earlier: LearnedFrom) -> Array:
    """Returns for each row whether its episode follows those of the earlier dataset."""
    if earlier.can_grow:
        counts = np.append(earlier.episodes, 0)
        return np.asarray(table["number_in_log"] >= counts[table["log"].clip(max=len(earlier.episodes))])
    count = earlier.episodes[0] if earlier.episodes else np.inf
    return np.asarray(table["stream"] >= count)
