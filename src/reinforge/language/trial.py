"""Tries a model on a few tokens, since some change their logits in further ways or have a cache of another kind."""

from collections.abc import Sequence

import torch

from reinforge.core.errors import SettingsError
from reinforge.language.model import CausalModel
from reinforge.language.reading import Reading, Tokens

_CONTEXTS = [1], [3, 1, 2, 3, 2]
_FOLLOWING = 2, 1, 3
_TOLERANCE = 1e-2
_FAILURES = TypeError, AttributeError, IndexError, RuntimeError


def _gap(model: CausalModel, reading: Reading, contexts: Sequence[Tokens]) -> float:
    """Returns how far the log-probabilities after a batch of contexts are from the model's own for each alone."""
    gaps = []
    for context, logits in zip(contexts, model.logits(reading.hidden, 1), strict=True):
        whole = torch.tensor([context], device=model.device)
        wanted = model.module(input_ids=whole, attention_mask=torch.ones_like(whole)).logits[0, -1]
        # All tokens are compared, since the likeliest has a log-probability near 0 in any case.
        gaps.append((logits.log_softmax(0) - wanted.log_softmax(0)).abs().max())
    return float(torch.stack(gaps).max())


def _gap_of_generating(model: CausalModel) -> float:
    reading = Reading(model.layers, _CONTEXTS)
    for token in _FOLLOWING:
        tokens = torch.full((len(_CONTEXTS), 1), token, device=model.device)
        reading.add(tokens, torch.ones_like(tokens))
    return _gap(model, reading, [[*context, *_FOLLOWING] for context in _CONTEXTS])


@torch.no_grad()
def try_finished_mask(model: CausalModel) -> None:
    """Sets `takes_finished_mask`. Some models make a window or positions from the mask, or add it to their scores."""
    layers = model.layers
    layers.takes_finished_mask = layers.continues and model.module.config._attn_implementation == "sdpa"
    try:
        layers.takes_finished_mask = layers.takes_finished_mask and _gap_of_generating(model) <= _TOLERANCE
    except (*_FAILURES, ValueError):
        layers.takes_finished_mask = False


@torch.no_grad()
def can_continue(model: CausalModel) -> bool:
    """Returns whether the model gives its own probabilities when it goes on from keys and values that were kept."""
    from transformers import DynamicLayer

    if model.layers.cache_name is None:
        return False
    longer = [[*context, *_FOLLOWING] for context in _CONTEXTS]
    try:
        first = Reading(model.layers, _CONTEXTS)
        if any(type(layer) is not DynamicLayer for layer in first.cache.layers):
            return False
        pasts = first.pasts(range(len(_CONTEXTS)), list(map(len, _CONTEXTS)))
        return _gap(model, Reading(model.layers, longer, pasts), longer) <= _TOLERANCE
    except _FAILURES:
        return False


@torch.no_grad()
def refuse_untrainable(model: CausalModel) -> None:
    """Raises unless generation in a padded batch gives the model's own probabilities."""
    refusal = f"network.language_model: a {type(model.module).__name__} cannot be trained here, as"
    advice = "Choose a model with attention and a key-value cache."
    if model.layers.cache_name is None:
        raise SettingsError(f"{refusal} it keeps its state in another way. {advice}")
    try:
        gap = _gap_of_generating(model)
    except _FAILURES as error:
        raise SettingsError(f"{refusal} generating raised {type(error).__name__}: {error}. {advice}") from error
    if not gap <= _TOLERANCE:
        raise SettingsError(f"{refusal} sampling and the loss would be {gap:.2g} nats apart. {advice}")
