"""Conversations as sequences of tokens, in the batches in which a model reads them."""

from collections.abc import Iterator, Sequence
from statistics import fmean

import numpy as np
from torch import Tensor

from reinforge.capture.named import Tensors
from reinforge.data.table import Table
from reinforge.language.model import CausalModel
from reinforge.spaces.leaves import Array, Arrays
from reinforge.spaces.ragged import ragged

_INPUTS = "tokens", "is_token", "valid", "nucleus"


def whole_episodes(table: Table) -> list[Array]:
    """Returns the rows of each episode in which the model acted, and that was not lost with its worker."""
    order = np.argsort(table["stream"], kind="stable")
    episodes = np.split(order, np.flatnonzero(np.diff(table["stream"][order])) + 1)
    return [rows for rows in episodes if len(rows) > 1 and table["last"][rows[-1]]]


def as_sequences(table: Table, episodes: Sequence[Array], with_nucleus: bool = False) -> Arrays:
    """Joins each episode's turns into one sequence. All columns are ragged, with an entry for each token.

    `valid` marks the tokens that the model wrote, and `log_prob` has their log-probabilities when they were sampled.
    """

    def joined(of_prompts: Array, of_completions: Array) -> Array:
        turns = np.stack([of_prompts, of_completions], 1)
        return ragged(np.concatenate(turns[rows].ravel()) for rows in episodes)

    def filled(column: str, value: float, dtype: type) -> Array:
        return ragged(np.full(len(tokens), value, dtype) for tokens in table[column])

    sequences = {
        "tokens": joined(table["prompt"], table["completion"]),
        "is_token": joined(filled("prompt", True, np.bool_), filled("completion", True, np.bool_)),
        "valid": joined(filled("prompt", False, np.bool_), filled("completion", True, np.bool_)),
        "log_prob": joined(filled("prompt", 0, np.float32), table["token_log_probs"]),
    }
    if with_nucleus:
        sequences["nucleus"] = joined(filled("prompt", 0, np.int64), table["nucleus"])
    return sequences


def before_written(valid: Tensor) -> Tensor:
    """Marks the places [batch, length] from which a written token is predicted. The first token is never written."""
    return valid.roll(-1, 1)


def written_tokens(model: CausalModel, batch: Tensors, temperature: float) -> tuple[Tensor, Tensor]:
    """Returns the log-probability [tokens] of each token that the model wrote, and the hidden state before it."""
    valid = batch["valid"]
    hidden = model.hidden(batch["tokens"], before_written(valid))
    nucleus = batch["nucleus"][valid] if "nucleus" in batch else None
    return model.log_probs(hidden, batch["tokens"][valid], temperature, nucleus), hidden


def _together(tokens: Sequence[Array], valid: Sequence[Array], size: int) -> list[Array]:
    """Returns the rows of each batch. Those with one prompt stay together, and else those of similar lengths."""
    by_prompt: dict[bytes, list[int]] = {}
    for row in sorted(range(len(tokens)), key=lambda row: len(tokens[row])):
        by_prompt.setdefault(tokens[row][: valid[row].argmax()].tobytes(), []).append(row)
    order = np.concatenate(sorted(by_prompt.values(), key=lambda rows: fmean(len(tokens[row]) for row in rows)))
    return np.split(order, range(size, len(order), size))


def microbatches(minibatch: Tensors, size: int) -> Iterator[Tensors]:
    """Yields the parts of a padded minibatch, each with the number of written tokens in the whole."""
    lengths = minibatch["is_token"].sum(1).numpy(force=True)
    tokens = [row[:length] for row, length in zip(minibatch["tokens"].numpy(force=True), lengths, strict=True)]
    count = minibatch["valid"].sum()
    for rows in _together(tokens, list(minibatch["valid"].numpy(force=True)), size):
        length = int(lengths[rows].max())
        yield {name: own[rows.tolist(), :length] for name, own in minibatch.items()} | {"minibatch_tokens": count}


def padded_batches(sequences: Arrays, size: int) -> Iterator[tuple[Array, Arrays]]:
    """Yields the rows of each batch, and what the model reads of them."""
    for rows in _together(list(sequences["tokens"]), list(sequences["valid"]), size):
        length = max(map(len, sequences["tokens"][rows]))
        batch = {}
        for name in filter(sequences.__contains__, _INPUTS):
            batch[name] = np.stack([np.pad(own, (0, length - len(own))) for own in sequences[name][rows]])
        yield rows, batch
