"""Runs a model's layers over tokens, and reads only once what several sequences start with."""

import inspect
from collections.abc import Sequence
from os.path import commonprefix
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

Past = list[Tensor]
"""Each layer's keys and values [heads, tokens, size] for the start of one sequence."""
Tokens = Sequence[int]

# Fewer tokens than this are read again sooner than a call of their own takes.
_FEWEST_SHARED = 24


class Layers:
    """A model of Transformers without its output layer."""

    def __init__(self, model: Any) -> None:
        self._layers = model.base_model
        # Models that bring their own code may still use the argument's earlier name.
        arguments = inspect.signature(self._layers.forward).parameters
        self.cache_name = next((name for name in ("cache", "past_key_values") if name in arguments), None)
        """A forward with **kwargs would take a cache that it does not name, and ignore it."""
        self.continues = False
        """Whether it can go on from any `Past`. A sliding window or a recurrent layer has forgotten parts of one."""
        self.takes_finished_mask: bool | None = None
        """Whether it takes one token's mask in the shape that attention needs. That is tried only on a GPU."""

    @property
    def device(self) -> torch.device:
        return torch.device(self._layers.device)

    def whole(self, tokens: Tensor, is_token: Tensor) -> Tensor:
        """Returns the last hidden states of sequences [batch, length] that are padded at their ends."""
        hidden: Tensor = self._layers(input_ids=tokens, attention_mask=is_token, use_cache=False)[0]
        return hidden

    def after(self, cache: Any, tokens: Tensor, is_token: Tensor) -> tuple[Tensor, Any]:
        """Returns the last hidden states of further tokens, and the cache. `is_token` covers those in it too."""
        assert self.cache_name is not None
        positions = (is_token.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        if self.takes_finished_mask and tokens.shape[1] == 1:
            # Transformers looks whether any other mask is all ones, and so waits for the GPU.
            is_token = is_token.bool()[:, None, None]
        inputs = {"input_ids": tokens, "attention_mask": is_token, "position_ids": positions, self.cache_name: cache}
        output = self._layers(**inputs, use_cache=True)
        return output[0], output[1]


def _padded_in_front(sequences: Sequence[Tokens], device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns the tokens and their mask, both [batch, length]."""
    # The mask hides the padding, so any token can serve as that, and the tokenizer needs none of its own.
    length = max(map(len, sequences))
    tokens = [[0] * (length - len(sequence)) + list(sequence) for sequence in sequences]
    is_token = [[0] * (length - len(sequence)) + [1] * len(sequence) for sequence in sequences]
    return torch.tensor(tokens, device=device), torch.tensor(is_token, device=device)


def _cache_of(pasts: Sequence[Past], lengths: Sequence[int]) -> Any:
    """Returns a cache with the first tokens of each past, padded in front."""
    from transformers import DynamicCache

    columns = max(lengths)
    stacked = [
        torch.stack([pad(own[:, :kept], (0, 0, columns - kept, 0)) for own, kept in zip(part, lengths, strict=True)])
        for part in zip(*pasts, strict=True)
    ]
    cache = DynamicCache()
    for layer, (keys, values) in enumerate(zip(stacked[::2], stacked[1::2], strict=True)):
        cache.update(keys, values, layer)
    return cache


def shared_start(contexts: Sequence[Tokens]) -> Tokens:
    """Returns the tokens that all these different contexts start with, if it pays to read them apart."""
    start: Tokens = commonprefix([list(context[:-1]) for context in contexts])  # noqa: RUF071 - these are no paths.
    return start if len(start) * (len(contexts) - 1) >= _FEWEST_SHARED else ()


class Reading:
    """A batch of contexts that the model has read, and that grow. `pasts` has the start of each, if that is known."""

    def __init__(self, layers: Layers, contexts: Sequence[Tokens], pasts: Sequence[Past] | None = None) -> None:
        self._layers = layers
        # Equal contexts, such as those of a group, share their first pass.
        row_of = {tuple(context): row for row, context in enumerate(contexts)}
        distinct = list(row_of)
        if pasts:
            pasts = [pasts[row] for row in row_of.values()]
        elif layers.continues and (start := shared_start(distinct)):
            pasts = Reading(layers, [start]).pasts([0], [len(start)]) * len(distinct)
        tokens, self._is_token = _padded_in_front(distinct, layers.device)
        cache = None
        if pasts:
            # All rows read equally many tokens, some of them again, so that padding lies only in front.
            unread = max(len(context) - past[0].shape[1] for context, past in zip(distinct, pasts, strict=True))
            cache = _cache_of(pasts, [max(len(context) - unread, 0) for context in distinct])
            tokens = tokens[:, -unread:]
        hidden, self.cache = layers.after(cache, tokens, self._is_token)
        self.hidden = hidden[:, -1]
        """The last hidden state [batch, size] after each row's latest token."""
        if len(distinct) < len(contexts):
            places = {context: place for place, context in enumerate(distinct)}
            self.keep([places[tuple(context)] for context in contexts])

    def keep(self, rows: Sequence[int]) -> None:
        """Makes the batch consist of these rows."""
        index = torch.tensor(rows, device=self._layers.device)
        self.cache.reorder_cache(index)
        self._is_token = self._is_token[index]
        self.hidden = self.hidden[index]

    def add(self, tokens: Tensor, is_token: Tensor) -> Tensor:
        """Reads further tokens [batch, count], and returns their hidden states. Padding may only end a row."""
        self._is_token = torch.cat([self._is_token, is_token.long()], 1)
        hidden, self.cache = self._layers.after(self.cache, tokens, self._is_token)
        self.hidden = hidden[:, -1]
        return hidden

    def pasts(self, rows: Sequence[int], lengths: Sequence[int]) -> list[Past]:
        """Returns a copy of the keys and values of these rows, which have so many tokens each."""
        index = torch.tensor(rows, device=self._layers.device)
        parts = [part.index_select(0, index) for layer in self.cache.layers for part in (layer.keys, layer.values)]
        return [[part[place, :, -length:] for part in parts] for place, length in enumerate(lengths)]
